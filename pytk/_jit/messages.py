"""The compiler's log as errors and warnings."""

import re
import warnings

from pytk._jit.source import Source

# What the compiler is told to call the text, its appendix and each include folder.
TEXT, APPENDIX, FOLDER = "pytk_source", "pytk_appendix", "pytk_folder"
_ERROR = re.compile(
    r"^(?P<file>\S.*?)(?:\((\d+)\)|:(\d+)(?::\d+)?): (?:\w+ )?error[^:\n]*: (?P<what>.*)$", re.M
)
_INSTANTIATED = re.compile(r"at line (\d+) of (\S.*?)\s*$", re.M)


class CompileError(RuntimeError):
    """nvcc refused a kernel. `file` and `line` are the first error's, if known, and `log` is the rest."""

    __module__ = "pytk"

    def __init__(self, message: str, file: str | None = None, line: int | None = None, log: str = "") -> None:
        super().__init__(message)
        self.file, self.line, self.log = file, line, log


class KernelWarning(UserWarning):
    """A kernel compiled, but in a way that makes it slow."""

    __module__ = "pytk"


def with_real_names(log: str, source: Source) -> str:
    names = {TEXT: source.file, APPENDIX: "<arguments of load_kernel>"}
    names |= {f"{FOLDER}{index}": str(folder) for index, folder in enumerate(source.folders)}
    return re.sub(rf"{TEXT}|{APPENDIX}|{FOLDER}\d+", lambda found: names.get(found[0], found[0]), log)


def compile_error(log: str, source: Source) -> CompileError:
    shown = with_real_names(log, source)
    if not (error := _ERROR.search(log)):
        return CompileError(f"{source.name} did not compile:\n{shown}", source.file, None, shown)
    # An error inside a library's template is reported where the user's code reached it.
    places = [(error[2] or error[3], error["file"])]
    places += _INSTANTIATED.findall(log[error.end() :].split("\n\n")[0])
    own = (TEXT, *(f"{FOLDER}{index}/" for index in range(len(source.include_dirs))))
    line, file = next((place for place in places if place[1].startswith(own)), places[0])
    file = with_real_names(file, source)
    return CompileError(f"{file}:{line}: {error['what']}\n\n{shown}", file, int(line), shown)


def warn_if_slow(log: str, name: str, stacklevel: int) -> None:
    spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", log)), default=0)
    notes = [f"it spills {spilled} bytes of registers for each thread"] if spilled else []
    # Such as serialised wgmma, or an ignored setmaxnreg.
    notes += dict.fromkeys(re.findall(r"(\(C75\d\d\) .*?)(?: in (?:the )?function '\w+')?\.?$", log, re.M))
    for note in notes:
        warnings.warn(f"{name}: {note}", KernelWarning, stacklevel=stacklevel + 1)
