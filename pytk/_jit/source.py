"""What a unit is compiled from."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from pytk._build.files import GENERATED, INCLUDE, THUNDERKITTENS
from pytk._build.toolchain import NVCC_FLAGS

_OWN_FOLDERS = (INCLUDE, GENERATED, THUNDERKITTENS / "include", THUNDERKITTENS / "prototype")
_MOST_BYTES = 16 << 20


@dataclass(frozen=True)
class Source:
    name: str  # for messages and listings
    text: str
    file: str  # what messages call the text
    include_dirs: tuple[Path, ...] = ()
    appendix: str = ""  # generated lines that follow the text
    most_parts: int = 1  # how many compilers may share the work; the text reads PYTK_PART and PYTK_PARTS

    @classmethod
    def read(cls, name: str, path: Path, include_dirs: tuple[Path, ...] = (), appendix: str = "") -> "Source":
        if not path.is_file():
            raise FileNotFoundError(f"source {str(path)!r} is not a file")
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"source {str(path)!r} is larger than {_MOST_BYTES >> 20} MB")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        return cls(name, text, str(path), (path.absolute().parent, *include_dirs), appendix)

    @property
    def folders(self) -> tuple[Path, ...]:
        """Where includes are looked for, in order."""
        return (*self.include_dirs, *_OWN_FOLDERS)

    @property
    def key(self) -> str:
        """Of everything but the headers, which only a compilation reveals. No path is part of it."""
        added_flags = [os.environ.get(f"NVCC_{where}_FLAGS") for where in ("PREPEND", "APPEND")]
        parts = [self.text, self.appendix, len(self.folders), NVCC_FLAGS, added_flags]
        return digest(json.dumps(parts).encode())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def file_digest(path: Path) -> str | None:
    try:
        return digest(path.read_bytes())
    except OSError:
        return None
