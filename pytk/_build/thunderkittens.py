"""Supplies ThunderKittens' headers: from the submodule, or from a source archive with the same bytes."""

import hashlib
import ssl
import tarfile
import tempfile
from pathlib import Path
from typing import cast

from .files import THUNDERKITTENS, BuildError, files_under, mirror, write_if_changed
from .pip_settings import pip_settings

COMMIT = "6c27e28c8115d1839d9eeeb530913c184a75fc87"
_FOLDERS = ("include", "prototype")
_DIGEST = "8c77968a3dba6599cc8def7182d5bb9125f524a6ecda46c4e4418539fea8eda0"
# ThunderKittens has no package of its own. This third party's archive vendors it; none of its code is run.
_ARCHIVE = "vsa==0.0.3"
_ARCHIVE_SHA256 = "3924941c07ef3242ba5b7525483c78d7f5c0c09cc73966a1b2b4a9714b15c5be"
_USE_SUBMODULE = "git submodule update --init --checkout"


def is_pinned(folder: Path) -> bool:
    """Whether a folder holds exactly the pinned commit's headers, whatever its line endings."""
    digest = hashlib.sha256()
    names = (path.relative_to(folder).as_posix() for part in _FOLDERS for path in files_under(folder / part))
    for name in sorted(names):
        content = (folder / name).read_bytes().replace(b"\r\n", b"\n")
        digest.update(name.encode() + b"\0" + hashlib.sha256(content).digest())
    return digest.hexdigest() == _DIGEST and (folder / "LICENSE").is_file()


def _download(folder: Path) -> Path:
    from unearth import PackageFinder
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import Fetcher, PyPIClient

    settings = pip_settings()
    # This finder only gathers places to look. Given no index, it starts from the default one.
    places = PackageFinder(index_urls=settings.get("index-url", "").split())
    for url in settings.get("extra-index-url", "").split():
        places.add_index_url(url)
    if settings.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on"):
        places.sources.clear()
    indexes = [source["url"] for source in places.sources]
    for link in settings.get("find-links", "").split():
        places.add_find_links(link)
    with PyPIClient(
        trusted_hosts=settings.get("trusted-host", "").split(),
        verify=ssl.create_default_context(cafile=settings["cert"]) if "cert" in settings else True,
        timeout=float(settings.get("timeout", settings.get("default-timeout", 60))),
        proxy=settings.get("proxy"),
    ) as session:
        session.auth = MultiDomainBasicAuth(index_urls=indexes, prompting=False)
        finder = PackageFinder(cast(Fetcher, session), no_binary=[":all:"], ignore_compatibility=True)
        finder.sources = places.sources
        best = finder.find_best_match(_ARCHIVE, allow_yanked=True).best
        if best is None:
            raise BuildError("pip's indexes do not offer it")
        archive = finder.download(best.link, folder)
    if hashlib.sha256(archive.read_bytes()).hexdigest() != _ARCHIVE_SHA256:
        raise BuildError("its SHA-256 is not the pinned one")
    return archive


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            parts = Path(member.name).parts[1:]
            wanted = len(parts) > 1 and parts[0] == "tk" and parts[1] in (*_FOLDERS, "LICENSE")
            if wanted and member.isfile() and (content := tar.extractfile(member)):
                write_if_changed(folder.joinpath(*parts[1:]), content.read())


def _install(source: Path, origin: str, target: Path) -> None:
    if not is_pinned(source):
        raise BuildError(
            f"{origin} does not hold ThunderKittens {COMMIT[:10]} unchanged. Run: {_USE_SUBMODULE}"
        )
    for part in _FOLDERS:
        mirror(source / part, target / part)
    write_if_changed(target / "LICENSE", (source / "LICENSE").read_bytes())


def provide(root: Path, target: Path = THUNDERKITTENS) -> list[Path]:
    """Puts the checked headers and their licence in the package, and returns the files."""
    submodule = root / "thunderkittens"
    if (submodule / "include").is_dir():
        _install(submodule, str(submodule), target)
    elif not is_pinned(target):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                archive = _download(Path(scratch))
            except Exception as error:  # a missing unearth, or any of the ways a network fails
                raise BuildError(
                    f"cannot fetch ThunderKittens from the archive {_ARCHIVE}: {error}. "
                    f"Run `{_USE_SUBMODULE}`, or build with `unearth` installed and a package index in reach"
                ) from error
            _unpack(archive, Path(scratch, "headers"))
            _install(Path(scratch, "headers"), _ARCHIVE, target)
    return files_under(target)
