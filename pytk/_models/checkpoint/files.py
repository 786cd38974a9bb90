"""A checkpoint's JSON and safetensors files."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
# An index has a line for each tensor, and a configuration at most a few for each layer.
_MOST_CONFIG_MB, _MOST_INDEX_MB = 32, 128


def read_json(path: Path | None, most_mb: int = _MOST_CONFIG_MB) -> dict[str, Any]:
    """An empty dict if there is no such file."""
    if path is None or not path.is_file():
        return {}
    if path.stat().st_size > most_mb << 20:
        raise ValueError(f"{path} is larger than the limit of {most_mb} MB")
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


def shard_paths(folder: Path) -> list[Path]:
    """As transformers chooses: the file that the configuration names, the single one, or the index's."""
    named = read_json(folder / "config.json").get("transformers_weights")
    single, index = (named, named) if isinstance(named, str) else (_SINGLE, _INDEX)
    if single.endswith(".safetensors") and os.path.lexists(folder / single):
        return [_shard_path(folder, single)]
    names = section(
        read_json(folder / index, _MOST_INDEX_MB).get("weight_map"), f"weight_map in {folder / index}"
    )
    found = {
        repr(name): name for name in names.values() or [path.name for path in folder.glob("*.safetensors")]
    }
    if not found:
        raise FileNotFoundError(f"{folder} has no .safetensors file")
    return sorted({_shard_path(folder, name) for name in found.values()})


class Tensors:
    """Every tensor of a checkpoint, by name. Opening checks each file's header against its length."""

    def __init__(self, paths: list[Path], stack: ExitStack) -> None:
        try:
            import safetensors
        except ModuleNotFoundError as error:
            raise ImportError("checkpoints need safetensors: pip install 'pytk-kernels[models]'") from error
        self._sources: dict[str, tuple[Any, str] | torch.Tensor] = {}
        owners: dict[str, Any] | None = None
        for path in paths:
            try:
                file = stack.enter_context(safetensors.safe_open(path, "pt"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
            for name in file.keys():  # noqa: SIM118
                if name in self._sources:
                    owners = owners or section(
                        read_json(path.with_name(_INDEX), _MOST_INDEX_MB).get("weight_map"), "weight_map"
                    )
                    if name not in owners:
                        raise ValueError(f"{name} is in {path} and in another shard")
                    if owners[name] != path.name:
                        continue
                self._sources[name] = file, name
        self.unused = set(self._sources)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def rename(self, names: dict[str, str]) -> None:
        self._sources = {names.get(name, name): source for name, source in self._sources.items()}
        self.unused = {names.get(name, name) for name in self.unused}

    def stored_name(self, name: str) -> str:
        """Before any renaming."""
        source = self._sources.get(name)
        return source[1] if isinstance(source, tuple) else name

    def offer(self, name: str, tensor: torch.Tensor) -> None:
        self._sources[name] = tensor

    def _read(self, name: str) -> torch.Tensor:
        if (source := self._sources.get(name)) is None:
            raise ValueError(f"the checkpoint has no tensor {name}")
        return source if isinstance(source, torch.Tensor) else source[0].get_tensor(source[1])

    def like(self, name: str) -> torch.Tensor:
        """Its shape and type, on the meta device. The file is mapped, so no value is read."""
        return torch.empty_like(self._read(name), device="meta")

    def take(self, name: str) -> torch.Tensor:
        """It may be a view of the file, so whatever is kept must be a copy."""
        self.unused.discard(name)
        return self._read(name)

    def get(self, name: str) -> torch.Tensor | None:
        return self.take(name) if name in self else None
