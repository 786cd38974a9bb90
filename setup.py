"""Builds pytk's kernels and binding with ninja. The work is in pytk/_build."""

import importlib
import importlib.util
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.sdist import sdist

ROOT = Path(__file__).resolve().parent


def build_module(name: str) -> ModuleType:
    """Imports from pytk/_build without importing pytk, which needs torch and a finished build."""
    package = "_pytk_build"
    if package not in sys.modules:
        spec = importlib.util.spec_from_file_location(package, ROOT / "pytk/_build/__init__.py")
        assert spec is not None
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{package}.{name}")


class BuildWithNinja(build_ext):
    def run(self) -> None:
        # The products always land in the source tree too. Otherwise Python started there would import
        # the bare sources in place of the installed package.
        products = build_module("project").build(ROOT)
        if self.inplace:
            return
        for product in products:
            target = Path(self.build_lib) / product.relative_to(ROOT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(product, target)


class SourceWithHeaders(sdist):
    def run(self) -> None:
        build_module("thunderkittens").provide(ROOT)
        super().run()


toolchain = build_module("toolchain")
setup(
    ext_modules=[Extension("pytk._C", sources=[])],
    cmdclass={"build_ext": BuildWithNinja, "sdist": SourceWithHeaders},
    setup_requires=[] if toolchain.find_nvcc() else toolchain.NVCC_WHEELS,
)
