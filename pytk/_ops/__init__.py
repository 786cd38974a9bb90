"""The public calls, their plain-torch path and their registration with torch."""

try:
    import pytk._C as _C
except ModuleNotFoundError as error:
    raise ImportError("pytk is not built for this Python. Run `pip install .` in its checkout.") from error

from pytk._build.files import BUILTIN_UNIT

_C._set_builtin_unit(bytes(BUILTIN_UNIT))
