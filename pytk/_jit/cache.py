"""Compiled units on disk.

An entry is a folder named for its source's key and its headers' contents. It appears by one rename, and is
checked against its manifest each time it is used, so a half-written or damaged one is simply built again.
"""

import json
import os
import shutil
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pytk._build.files import BuildError
from pytk._build.toolchain import toolkit_version
from pytk._jit.compiler import Compiled, compile_unit, header_path
from pytk._jit.source import Source, digest, file_digest

VARIABLE = "PYTK_CACHE_DIR"
_LAYOUT = "units-v1"
_LIBRARY, _MANIFEST = "unit.so", "manifest.json"


@dataclass(frozen=True)
class Entry:
    folder: Path
    name: str
    log: str

    @property
    def library(self) -> Path:
        return self.folder / _LIBRARY


def _can_hold(path: Path) -> bool:
    return os.access(next(part for part in (path, *path.parents) if os.path.exists(part)), os.W_OK | os.X_OK)


def cache_folder() -> Path:
    """It may not exist yet. pytk loads code from it, so one that others could write to is refused."""
    if chosen := os.environ.get(VARIABLE):
        folder = Path(chosen).expanduser().absolute() / _LAYOUT
    else:
        base = os.environ.get("XDG_CACHE_HOME", "")
        folder = Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "pytk", _LAYOUT)
        if not (folder.is_absolute() and _can_hold(folder)):
            folder = Path(tempfile.gettempdir(), f"pytk-{os.getuid()}-{_LAYOUT}")
    if os.path.lexists(folder):
        _check_private(folder)
    return folder


def _check_private(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o022:
        raise BuildError(
            f"the kernel cache {folder} must be a folder that only you can write to; fix it or set {VARIABLE}"
        )


def _open(folder: Path, source: Source | None = None) -> Entry | None:
    """The entry, if it is whole and, given a source, was built from today's headers and toolkit."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if file_digest(folder / _LIBRARY) != manifest["library"]:
            return None
        if source is not None:
            if any(file_digest(header_path(source, *name)) != was for *name, was in manifest["headers"]):
                return None
            # Where either is unknown, as on a machine with no compiler, the unit is still good.
            if len({manifest["toolkit"], toolkit_version()} - {None}) > 1:
                return None
        return Entry(folder, manifest["name"], manifest["log"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _find(cache: Path, source: Source) -> Entry | None:
    return next(filter(None, (_open(folder, source) for folder in cache.glob(f"{source.key}-*"))), None)


def _publish(cache: Path, source: Source, compiled: Compiled) -> Entry:
    manifest = {"name": source.name, "library": digest(compiled.library), "log": compiled.log}
    inputs = {"headers": compiled.headers, "toolkit": toolkit_version()}
    staged = cache / f"{source.key}.partial"
    folder = cache / f"{source.key}-{digest(json.dumps(inputs).encode())}"
    for stale in (staged, folder):
        shutil.rmtree(stale, ignore_errors=True)
    staged.mkdir(mode=0o700)
    (staged / _LIBRARY).write_bytes(compiled.library)
    (staged / _MANIFEST).write_text(json.dumps(manifest | inputs))
    return Entry(staged.rename(folder), source.name, compiled.log)


def cached_unit(source: Source) -> Entry:
    """Compiles at most once, however many processes ask. A hit writes nothing and starts no compiler."""
    cache = cache_folder()
    if entry := _find(cache, source):
        return entry
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_private(cache)
        with _lock(cache, source.key):
            return _find(cache, source) or _publish(cache, source, compile_unit(source))
    except OSError as error:
        raise BuildError(
            f"cannot build {source.name} into {cache}: {error}. {VARIABLE} moves the cache"
        ) from error


def _lock(cache: Path, key: str) -> FileLock:
    # The system frees it when its holder dies.
    return FileLock(cache / f"{key}.lock", mode=0o600)


def entries() -> list[Entry]:
    return list(filter(None, map(_open, sorted(cache_folder().glob("*-*")))))


def clear() -> int:
    """Waits for builds under way, and returns how many entries it removed. Loaded units go on working."""
    cache = cache_folder()
    folders = [path for path in cache.glob("*") if path.is_dir()]
    for folder in folders:
        with _lock(cache, folder.stem.partition("-")[0]):
            shutil.rmtree(folder, ignore_errors=True)
    return len(folders)
