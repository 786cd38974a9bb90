"""The configs that pytk.tune chose, in the cache. The planner asks here when it first meets a workload.

An entry is a JSON file, named for the card and this version of pytk and then for the workload. It only names
one of the planner's own candidates, so no entry can make a result wrong.
"""

import functools
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import pytk._C as _C
from pytk._build.files import BUILTIN_UNIT, BuildError
from pytk._jit import cache
from pytk._jit.source import digest, file_digest

_FORMAT = 1


@functools.cache
def _prefix(card: str) -> str:
    """The kernels themselves stand for the version, since a change to any may change which is fastest."""
    return digest(f"{card} {file_digest(BUILTIN_UNIT)}".encode())


def _file_name(card: str, workload: str) -> str:
    return f"{_prefix(card)}-{digest(workload.encode())}{cache.TUNED_SUFFIX}"


@functools.cache
def _stored() -> dict[str, Path]:
    """The folder is listed once, since a server meets a new workload at almost every step."""
    try:
        return {path.name: path for path in cache.cache_folder().glob(f"*{cache.TUNED_SUFFIX}")}
    except (BuildError, OSError):
        return {}  # tune writes to no such folder, and a call that was never tuned must not need one


def _find(card: str, workload: str, list_candidates: Callable[[], list[str]]) -> int | None:
    path = _stored().get(_file_name(card, workload)) if _stored() else None
    if path is None:
        return None
    try:
        entry = json.loads(path.read_bytes())
        if (entry["format"], entry["workload"]) != (_FORMAT, workload):
            raise ValueError("it is for another call")
        return list_candidates().index(entry["config"])
    except FileNotFoundError:
        return None  # the cache was cleared
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        del _stored()[path.name]
        warnings.warn(
            f"pytk ignores the damaged tuning entry {path} ({error!r}); pytk.tune writes it again",
            stacklevel=3,
        )
        return None


def keep(checked: "_C._CheckedGemm", config: "_C._Config") -> None:
    card, workload = checked.card, config.workload
    sizes = "x".join(map(str, checked.sizes[1:]))
    entry = {
        "format": _FORMAT,
        "name": f"tuned {sizes} on {card}",
        "workload": workload,
        "config": config.name,
    }
    path = cache.writable_folder() / _file_name(card, workload)
    staged = path.with_suffix(f".{os.getpid()}")
    staged.write_text(json.dumps(entry))
    _stored()[path.name] = staged.replace(path)
    _C._set_tuning(_find)


def ignore() -> None:
    """Until the next `keep`, this process's calls follow the planner alone."""
    _C._set_tuning(None)


_C._set_tuning(_find)
