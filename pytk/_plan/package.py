"""A plan as a pip-installable package. It uses only the public interface and plan_v1.cuh, so every later
release runs it. Its kernels are compiled when it is first imported, against the pytk that is installed."""

import re
from importlib import metadata
from pathlib import Path

from pytk._build.files import write_if_changed
from pytk._jit.source import digest

_FORMAT = 1
# Wherever the package is installed, these are too.
_NEEDED_MODULES = {
    *("pip", "setuptools", "pkg_resources", "wheel", "einops", "filelock", "tqdm", "torchgen", "functorch"),
    *("triton", "nvidia", "cuda", "sympy", "mpmath", "networkx", "jinja2", "markupsafe", "fsspec"),
    "typing_extensions",
}


def _distribution(name: str) -> str:
    """pip replaces any distribution of the same name, and ignores case and runs of underscores in it."""
    plain = re.sub(r"_+", "-", name.strip("_").lower())
    suffix = "" if plain.replace("-", "_") == name else f".{digest(name.encode())[:8]}"
    return f"pytk-plan-{plain}{suffix}"


def _check_module_is_free(name: str) -> None:
    """pip would write the package over another distribution's files without a word."""
    owners = [
        owner
        for owner in metadata.packages_distributions().get(name, [])
        if not any(file.name == f"{name}_kernel.cu" for file in metadata.files(owner) or [])
    ]
    if owners or name in _NEEDED_MODULES:
        raise ValueError(
            f"name {name!r} is a module of the distribution {(owners or [name])[0]}, which installing the "
            "package would overwrite; choose another"
        )


def _files(name: str, arguments: list[str], source: str) -> dict[str, str]:
    listed = "".join(f"    {argument},\n" for argument in arguments)
    init = f'''"""run(A, B, C=None, alpha=1.0, beta=0.0) gives D = epilogue(alpha * A @ B + beta * C)."""

from pathlib import Path

import pytk
import torch

plan = pytk.GemmPlan(
{listed})
# The first import compiles the kernels into pytk's cache.
run = plan.build(Path(__file__).with_name("{name}_kernel.cu")).run
'''
    setup = f"""from setuptools import setup

setup(
    name="{_distribution(name)}",
    version="1.0",
    packages=["{name}"],
    package_data={{"{name}": ["*.cu", "*.cuh"]}},
    install_requires=["pytk-kernels"],
)
"""
    return {"setup.py": setup, f"{name}/__init__.py": init, f"{name}/{name}_kernel.cu": source}


def _stamped(path: Path, text: str) -> str:
    comment = "//" if path.suffix == ".cu" else "#"
    return f"{comment} Emitted by pytk in format {_FORMAT}. Checksum: {digest(text.encode())[:16]}\n{text}"


def _is_as_emitted(path: Path) -> bool:
    stamp, _, text = path.read_bytes().replace(b"\r\n", b"\n").partition(b"\n")
    found = re.fullmatch(rb"\S+ Emitted by pytk in format \d+\. Checksum: (\w+)", stamp)
    return found is not None and found[1].decode() == digest(text)[:16]


def write_package(folder: Path, name: str, arguments: list[str], source: str, overwrite: bool) -> Path:
    _check_module_is_free(name)
    files = {folder / path: text for path, text in _files(name, arguments, source).items()}
    for path in files:
        if blocking := [part for part in path.parents if part.exists() and not part.is_dir()]:
            raise NotADirectoryError(f"{blocking[0]} is a file, and the package needs a folder there")
        if path.is_dir() or (path.exists() and not overwrite and not _is_as_emitted(path)):
            raise FileExistsError(
                f"{path} was edited, or was not written by pytk, so nothing was emitted. "
                "Choose another folder, or allow it to be overwritten"
            )
    for path, text in files.items():
        write_if_changed(path, _stamped(path, text))
    return folder
