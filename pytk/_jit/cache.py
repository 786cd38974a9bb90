"""Compiled units on disk, and the folder that also holds what pytk.tune chose.

An entry is a zip file named for its source's key and its headers' contents. It appears by one rename, and its
checksums are tested on each use, so a half-written or damaged one is simply built again.
"""

import json
import os
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

from filelock import FileLock

from pytk._build.files import BuildError
from pytk._build.toolchain import toolkit_version
from pytk._jit.compiler import Compiled, compile_unit, header_path
from pytk._jit.source import Source, digest, file_digest

VARIABLE = "PYTK_CACHE_DIR"
_LAYOUT = "units-v1"
TUNED_SUFFIX = ".tuned"
_MANIFEST = "manifest.json"
_DAMAGED = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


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


def writable_folder() -> Path:
    folder = cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("it is read-only")
    except OSError as error:
        raise BuildError(f"cannot write to {folder}: {error}. {VARIABLE} moves the cache") from error
    _check_private(folder)
    return folder


def _check_private(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o022:
        raise BuildError(
            f"the kernel cache {folder} must be a folder that only you can write to; fix it or set {VARIABLE}"
        )


def _manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    return json.loads(archive.read(_MANIFEST))


def _open(path: Path, source: Source) -> Compiled | None:
    """The entry, if it is whole and was built from today's headers and toolkit."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = _manifest(archive)
            if any(file_digest(header_path(source, *name)) != was for *name, was in manifest["headers"]):
                return None
            # Where either is unknown, as on a machine with no compiler, the unit is still good.
            if len({manifest["toolkit"], toolkit_version()} - {None}) > 1:
                return None
            cubins = [archive.read(f"{part}.cubin") for part in range(manifest["parts"])]
            return Compiled(
                cubins, manifest["kernels"], archive.read("description"), manifest["log"], manifest["headers"]
            )
    except _DAMAGED:
        return None


def _find(cache: Path, source: Source) -> Compiled | None:
    return next(filter(None, (_open(path, source) for path in cache.glob(f"{source.key}-*.zip"))), None)


def _publish(cache: Path, source: Source, compiled: Compiled) -> Compiled:
    inputs = {"headers": compiled.headers, "toolkit": toolkit_version()}
    outputs = {
        "name": source.name,
        "parts": len(compiled.cubins),
        "kernels": compiled.kernels,
        "log": compiled.log,
    }
    staged = cache / f"{source.key}-partial"
    with zipfile.ZipFile(staged, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps(inputs | outputs))
        archive.writestr("description", compiled.description)
        for part, cubin in enumerate(compiled.cubins):
            archive.writestr(f"{part}.cubin", cubin)
    staged.chmod(0o644)
    staged.replace(cache / f"{source.key}-{digest(json.dumps(inputs).encode())}.zip")
    return compiled


def cached_unit(source: Source) -> Compiled:
    """Compiles at most once, however many processes ask. A hit writes nothing and starts no compiler."""
    cache = cache_folder()
    if entry := _find(cache, source):
        return entry
    try:
        with _lock(writable_folder(), source.key):
            return _find(cache, source) or _publish(cache, source, compile_unit(source))
    except OSError as error:
        raise BuildError(
            f"cannot build {source.name} into {cache}: {error}. {VARIABLE} moves the cache"
        ) from error


def _lock(cache: Path, key: str) -> FileLock:
    # The system frees it when its holder dies.
    return FileLock(cache / f"{key}.lock", mode=0o600)


def _name_of(path: Path) -> str:
    try:
        if path.suffix == TUNED_SUFFIX:
            return json.loads(path.read_bytes())["name"]
        with zipfile.ZipFile(path) as archive:
            return _manifest(archive)["name"]
    except _DAMAGED:
        return "(damaged)"


def entries() -> dict[Path, str]:
    """Each entry's file, and the name of its kernel or of its tuned call."""
    folder = cache_folder()
    return {path: _name_of(path) for suffix in (".zip", TUNED_SUFFIX) for path in folder.glob(f"*{suffix}")}


def clear() -> int:
    """Returns how many entries it removed. Loaded units go on working."""
    cache = cache_folder()
    paths = list(cache.glob("*-*"))
    for path in paths:
        with _lock(cache, path.name.partition("-")[0]):
            path.unlink(missing_ok=True)
    return len(paths)
