"""Runs nvcc. It hands its arguments to a shell, so it is shown only names that pytk chose: it runs in a
temporary folder, and reaches the include folders through links."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pytk._build.files import BuildError
from pytk._build.toolchain import LINK_FLAGS, NVCC_FLAGS, OLDEST_CUDA, Nvcc, find_nvcc
from pytk._jit.messages import APPENDIX, FOLDER, TEXT, compile_error
from pytk._jit.source import Source, file_digest

# A header's folder (its number in Source.folders, or -1 for an absolute path), its path there and its digest.
Header = tuple[int, str, str | None]
_ATTEMPTS = 3


@dataclass(frozen=True)
class Compiled:
    library: bytes
    log: str
    headers: list[Header]


def header_path(source: Source, folder: int, name: str) -> Path:
    return Path(name) if folder < 0 else source.folders[folder] / name


def _included(rule: str, nvcc: Nvcc) -> list[tuple[int, str]]:
    """The headers in a make rule, apart from the toolkit's and the system's."""
    words = re.findall(r"(?:\\ |\S)+", rule.partition(":")[2].replace("\\\n", " "))
    found = []
    for word in dict.fromkeys(re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words):
        if linked := re.fullmatch(rf"{FOLDER}(\d+)/(.*)", word):
            found.append((int(linked[1]), linked[2]))
        elif os.path.isabs(word) and not Path(word).resolve().is_relative_to(nvcc.include):
            found.append((-1, word))
    return found


def _lay_out(source: Source, work: Path) -> Path:
    for index, folder in enumerate(source.folders):
        (work / f"{FOLDER}{index}").symlink_to(folder.absolute())
    # So deep that an include of "../x.h" finds nothing here, and goes on to the include folders.
    unit = Path(*"_" * 16, "unit.cu")
    (work / unit.parent).mkdir(parents=True)
    text = f'#line 1 "{TEXT}"\n{source.text}\n\n#line 1 "{APPENDIX}"\n{source.appendix}\n'
    (work / unit).write_text(text, encoding="utf-8", errors="replace")
    return unit


def _run(nvcc: Nvcc, source: Source, work: Path, *arguments: object) -> str:
    result = subprocess.run(
        [nvcc.path, *map(str, arguments)],
        cwd=work,
        # Its own temporary files then go when this folder does.
        env={**os.environ, "TMPDIR": str(work), "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if result.returncode:
        raise compile_error(result.stdout, source)
    return result.stdout


def compile_unit(source: Source) -> Compiled:
    if (nvcc := find_nvcc()) is None:
        raise BuildError(
            f"compiling {source.name} needs nvcc {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or later and g++, and "
            "pytk found no working pair. Set CUDA_HOME, or run: pip install 'pytk-kernels[nvcc]'"
        )
    with tempfile.TemporaryDirectory(prefix="pytk-") as temporary:
        work = Path(temporary)
        unit, before = _lay_out(source, work), None
        flags = [*NVCC_FLAGS, *(f"-I{FOLDER}{index}" for index in range(len(source.folders)))]
        # Host code that nothing calls, such as a file's own main, is dropped with whatever it would need.
        flags += ["-Xcompiler=-O0,-ffunction-sections,-fdata-sections", "-MMD", "-MF", "unit.d"]
        for _ in range(_ATTEMPTS):
            log = _run(nvcc, source, work, *flags, "-c", unit, "-o", "unit.o")
            names = _included(os.fsdecode((work / "unit.d").read_bytes()), nvcc)
            headers = [(*name, file_digest(header_path(source, *name))) for name in names]
            # A header saved during the compilation would pair its new digest with the old code.
            started = (work / unit).stat().st_ctime_ns
            if headers == before or all(header_path(source, *n).stat().st_ctime_ns <= started for n in names):
                break
            before = headers
        else:
            raise BuildError(f"the headers of {source.name} kept changing while it was compiled")
        link = [*LINK_FLAGS, f"-L{nvcc.lib}", "-Xlinker=--gc-sections,--no-undefined"]
        _run(nvcc, source, work, *link, "unit.o", "-o", "unit.so")
        return Compiled((work / "unit.so").read_bytes(), log, headers)
