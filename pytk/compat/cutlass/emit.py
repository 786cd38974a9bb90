"""cutlass.emit.pytorch."""

import dataclasses
import os
import warnings

from pytk import GemmModule, GemmPlan
from pytk.compat.cutlass._types import check_cc

__all__ = ["pytorch"]


def pytorch(
    op: GemmPlan, name: str, cc: int, jit: bool = False, sourcedir: str | os.PathLike[str] = ""
) -> GemmModule | None:
    """Writes a package for `op` into `sourcedir`. With `jit`, it also builds it and returns the module."""
    if not isinstance(op, GemmPlan):
        raise TypeError(f"op must be what a plan's construct() returned; got {type(op).__name__}")
    check_cc("cc", cc)
    plan = dataclasses.replace(op, name=name)
    try:
        plan.emit(sourcedir)
    except FileExistsError as conflict:
        # The default folder is the current one, which often has a setup.py of its own.
        if not jit:
            raise
        warnings.warn(str(conflict), stacklevel=2)
    return plan.build() if jit else None
