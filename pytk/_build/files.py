"""Where built things live in the package, and writing them without waking ninja needlessly."""

import os
from fnmatch import fnmatch
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
INCLUDE = PACKAGE / "_include"
THUNDERKITTENS = INCLUDE / "thunderkittens"
HEADERS = INCLUDE / "pytk"
GENERATED = INCLUDE / "generated"
BUILTIN_UNIT = PACKAGE / "libpytk_builtin.so"
PTXAS_REPORT = GENERATED / "ptxas.txt"


class BuildError(RuntimeError):
    """A build cannot go on. The message says what to do."""


def write_if_changed(path: Path, content: bytes | str, mode: int = 0o644) -> Path:
    data = content.encode() if isinstance(content, str) else content
    if not path.is_file() or path.read_bytes() != data:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, since a running process may have the old file mapped.
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_bytes(data)
        partial.chmod(mode)
        partial.replace(path)
    return path


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def mirror(source: Path, target: Path, without: tuple[str, ...] = ()) -> None:
    """Makes `target` hold the files of `source` that match no pattern, touching only those that differ."""
    names = (path.relative_to(source) for path in files_under(source))
    wanted = {
        write_if_changed(target / name, (source / name).read_bytes())
        for name in names
        if not any(fnmatch(str(name), pattern) for pattern in without)
    }
    for stale in set(files_under(target)) - wanted:
        stale.unlink()
