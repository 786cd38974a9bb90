"""A checkpoint's JSON and safetensors files."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_MOST_JSON_BYTES = 256 << 20


def read_json(path: Path) -> dict[str, Any]:
    """An empty dict if there is no such file."""
    if not path.is_file():
        return {}
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise ValueError(f"{path} is larger than {_MOST_JSON_BYTES >> 20} MB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    return section(content, str(path))


def section(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be a JSON object; got {type(value).__name__}")
    return value or {}


def _shard_path(folder: Path, name: Any) -> Path:
    if not isinstance(name, str) or os.path.isabs(name) or ".." in Path(name).parts or "\0" in name:
        raise ValueError(f"the shard {name!r} is outside {folder}")
    path, home = folder / name, folder.resolve()
    # Hugging Face's cache keeps each snapshot as links to files elsewhere in that cache.
    if snapshots := [part for part in (home, *home.parents) if part.name == "snapshots"]:
        home = snapshots[0].parent.parent if snapshots[0].parent.name.startswith("models--") else home
    if not path.resolve().is_relative_to(home):
        raise ValueError(f"the shard {name!r} is a link to {path.resolve()}, outside {folder}")
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing")
    return path


class Tensors:
    """Every tensor of a checkpoint, by name. Opening checks each file's header against its length."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        try:
            import safetensors
        except ModuleNotFoundError as error:
            raise ImportError(
                "load_checkpoint needs safetensors: pip install 'pytk-kernels[models]'"
            ) from error
        index = section(read_json(folder / _INDEX).get("weight_map"), f"weight_map in {folder / _INDEX}")
        found = (
            [_SINGLE] if (folder / _SINGLE).exists() else [path.name for path in folder.glob("*.safetensors")]
        )
        paths = {
            _shard_path(folder, name)
            for name in {repr(name): name for name in index.values() or found}.values()
        }
        if not paths:
            raise FileNotFoundError(f"{folder} has no .safetensors file")
        self._files: dict[str, Any] = {}
        for path in sorted(paths):
            try:
                file = stack.enter_context(safetensors.safe_open(path, "pt"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
            for name in file.keys():  # noqa: SIM118
                if index and name in index and folder / index[name] != path:
                    continue
                if self._files.setdefault(name, file) is not file:
                    raise ValueError(f"{name} is in {path} and in another shard")
        self.unused = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str) -> torch.Tensor:
        """It may be a view of the file, so whatever is kept must be a copy."""
        if name not in self._files:
            raise ValueError(f"the checkpoint has no tensor {name}")
        self.unused.discard(name)
        return self._files[name].get_tensor(name)
