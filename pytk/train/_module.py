"""Gives a module an FP8 forward where it stands, so its hooks and every reference to it stay good."""

import functools
from types import MethodType
from typing import Any

from pytk.nn._linear import class_before_conversion

# Of a pickled module: its float class's own attributes, `recipe`, and this under `_VERSION_KEY`.
_VERSION, _VERSION_KEY = 1, "_pytk_train_version"


class Trained:
    """The first base of such a module's class."""

    recipe: str

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {_VERSION_KEY: _VERSION}  # type: ignore[operator]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state[_VERSION_KEY]) != _VERSION:
            raise ValueError(
                f"this module was saved in version {version} of pytk.train's format; upgrade pytk"
            )
        super().__setstate__({key: value for key, value in state.items() if key != _VERSION_KEY})  # type: ignore[misc]

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={self.recipe!r}"]))  # type: ignore[misc]


# For each kind of module, by a name that pickles hold, the class that has its forward.
FORWARDS: dict[str, type] = {}


@functools.cache
def trained_class(kind: str, original: type) -> type:
    """Keeps a module an instance of its own class, with that class's other methods."""

    def reduce(module: Any, protocol: int) -> Any:
        return _new_module, (kind, original), module.__getstate__()

    members = {"__module__": "pytk.train", "_converted_from": original, "__reduce_ex__": reduce}
    return type(f"Fp8{original.__name__}", (FORWARDS[kind], original), members)


def _new_module(kind: str, original: type) -> Any:
    return object.__new__(trained_class(kind, original))


_new_module.__module__ = "pytk.train"


def convert_module(module: Any, kind: str, recipe: str) -> None:
    if not isinstance(module, Trained):
        own = vars(FORWARDS[kind]).get("_converted_from")
        original = class_before_conversion(module)
        module.__class__ = FORWARDS[kind] if original is own else trained_class(kind, original)
    module.recipe = recipe
    if "_old_forward" in vars(module):  # what accelerate's device hook calls
        module._old_forward = MethodType(type(module).forward, module)
