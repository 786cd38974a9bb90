"""Runs nvcc. It hands its arguments to a shell, so it is shown only names that pytk chose: it runs in a
temporary folder, and reaches the include folders through links."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pytk._build.files import BuildError
from pytk._build.toolchain import NVCC_FLAGS, Nvcc, find_nvcc, no_nvcc
from pytk._jit.messages import APPENDIX, FOLDER, TEXT, compile_error
from pytk._jit.source import Source, file_digest

# A header's folder (its number in Source.folders, or -1 for an absolute path), its path there and its digest.
Header = tuple[int, str, str | None]
_ATTEMPTS = 3
_MOST_JOBS = 8  # each takes about a gigabyte


@dataclass(frozen=True)
class Compiled:
    cubins: list[bytes]
    kernels: list[tuple[int, str]]  # the cubin and the symbol of each
    description: bytes  # see kernels/abi/description.h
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


def _compile_part(nvcc: Nvcc, source: Source, work: Path, unit: Path, part: int, parts: int) -> str:
    """Leaves unit.cubin, unit.ptx and unit.d in a folder named for the part, and returns the log."""
    (work / str(part)).mkdir(exist_ok=True)
    flags = [*NVCC_FLAGS, *(f"-I{FOLDER}{index}" for index in range(len(source.folders)))]
    flags += [f"-DPYTK_PART={part}", f"-DPYTK_PARTS={parts}", "--keep", f"--keep-dir={part}"]
    result = subprocess.run(
        [nvcc.path, *flags, "-MMD", "-MF", f"{part}/unit.d", "-cubin", unit, "-o", f"{part}/unit.cubin"],
        cwd=work,
        env={**os.environ, "TMPDIR": ".", "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if result.returncode:
        raise compile_error(result.stdout, source)
    return result.stdout


def _gather(folders: list[Path], log: str, headers: list[Header]) -> Compiled:
    texts = [(folder / "unit.ptx").read_text(errors="replace") for folder in folders]
    entries = sorted(
        (int(index), part, symbol)
        for part, text in enumerate(texts)
        for symbol, index in re.findall(r"\.entry (\w*10pytk_entryILi(\d+)E\w*)", text)
    )
    # PTX leaves out the zeros at the end of a constant.
    found = re.search(r"\.b8 pytk_description\[(\d+)\](?: = \{([\d, ]*)\})?;", texts[0])
    description = (
        bytes(map(int, re.findall(r"\d+", found[2] or ""))).ljust(int(found[1]), b"\0") if found else b""
    )
    cubins = [(folder / "unit.cubin").read_bytes() for folder in folders]
    return Compiled(cubins, [entry[1:] for entry in entries], description, log, headers)


def _jobs() -> int:
    limit = os.environ.get("MAX_JOBS", "")
    return max(1, int(limit)) if limit.isdecimal() else min(len(os.sched_getaffinity(0)), _MOST_JOBS)


def compile_unit(source: Source) -> Compiled:
    if (nvcc := find_nvcc()) is None:
        raise BuildError(
            f"compiling {source.name} needs nvcc, and {no_nvcc()}. "
            "Set CUDA_HOME, or run: pip install 'pytk-kernels[nvcc]'"
        )
    parts = min(source.most_parts, _jobs())
    with tempfile.TemporaryDirectory(prefix="pytk-") as temporary, ThreadPoolExecutor(parts) as pool:
        work = Path(temporary)
        unit, before = _lay_out(source, work), None
        for _ in range(_ATTEMPTS):
            log = "".join(
                pool.map(lambda part: _compile_part(nvcc, source, work, unit, part, parts), range(parts))
            )
            names = _included(os.fsdecode((work / "0/unit.d").read_bytes()), nvcc)
            headers = [(*name, file_digest(header_path(source, *name))) for name in names]
            # A header saved during the compilation would pair its new digest with the old code.
            started = (work / unit).stat().st_ctime_ns
            if headers == before or all(header_path(source, *n).stat().st_ctime_ns <= started for n in names):
                return _gather([work / str(part) for part in range(parts)], log, headers)
            before = headers
    raise BuildError(f"the headers of {source.name} kept changing while it was compiled")
