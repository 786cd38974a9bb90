"""What reading a configuration gives, and what every writer does. docs/formats.md says what is written."""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from pytk._formats import Parts
from pytk._formats.base import as_integers, matrices
from pytk._models.checkpoint.files import section
from pytk._models.checkpoint.layouts.base import EXACT, Entries, Layout
from pytk._tensor.store import Store
from pytk.nn import _state

Config = dict[str, Any]
# Of what pytk adds to a standard configuration.
RECORD_VERSION = 1
# A 4-bit scheme with this ending has the same weights, and FP8 activations.
WITH_FP8 = "-fp8"


class Rule(NamedTuple):
    layout: Layout
    # The layers that have it, as compressed-tensors says that: names, `re:` patterns and classes.
    targets: tuple[str, ...] = ()


def unsupported(what: str, supported: Any) -> ValueError:
    return ValueError(f"the checkpoint uses {what}, which pytk does not support; it takes {supported}")


def own_scheme(config: Config, usual: str) -> str:
    """A format that says nothing of activations has the scheme in pytk's record, if pytk wrote it."""
    scheme = section(config.get("pytk"), "the pytk record").get("scheme", usual)
    if scheme not in (usual, usual + WITH_FP8):
        raise ValueError(
            f"the checkpoint's pytk record has the scheme {scheme!r}, and its weights are {usual}"
        )
    return scheme


class SavedStack(NamedTuple):
    name: str
    store: Store
    dtype: torch.dtype
    # The names of an expert's matrices, with * for its number. None if the architecture stores one tensor.
    layers: list[str] | None

    @property
    def rows(self) -> int:
        """Of each of those matrices."""
        return self.store.shape[1] // len(self.layers or [self.name])


def one_by_one(stacks: list[SavedStack]) -> bool:
    """Other libraries take a module's two stacks to be stored alike."""
    return len({stack.store.format.scheme for stack in stacks}) == 1 and all(
        stack.layers and not stack.store.transposed for stack in stacks
    )


class Writer(ABC):
    """It keeps to what its format's own readers read right, and stores the rest as floats."""

    def __init__(self) -> None:
        self.float_layers: dict[str, str] = {}
        # The names of the layers that are stored as codes, and of experts' with * for the number.
        self.layers: dict[Layout, list[str]] = defaultdict(list)
        self.experts: dict[Layout, list[str]] = defaultdict(list)

    @abstractmethod
    def layout_for(self, store: Store) -> Layout | None:
        """None if the format cannot hold this layer."""

    @abstractmethod
    def layout_for_experts(self, stacks: list[SavedStack]) -> Layout | None:
        """For the two weights of one module."""

    @abstractmethod
    def _config(self, floats: list[str], float_experts: list[str]) -> Config:
        """What it has under "pytk" joins the record."""

    def drops_weight(self, scheme: str) -> bool:
        """Whether transformers would initialise such a layer while it has no `weight`."""
        return False

    def add(self, name: str, store: Store, dtype: torch.dtype, as_floats: bool) -> Entries:
        """A layer's tensors by their last names. Those that take new memory are on the CPU."""
        if as_floats or (layout := self.layout_for(store)) is None:
            return self._add_floats(name, store, dtype)
        self.layers[layout].append(name)
        return self._write(name, layout, store.format.unpack(store.parts, store.shape), store, dtype)

    def _write(self, name: str, layout: Layout, plain: Parts, store: Store, dtype: torch.dtype) -> Entries:
        return layout.write(plain, store.format, (len(plain.data), store.shape[-1]), dtype)

    def add_experts(self, stacks: list[SavedStack]) -> tuple[Entries, bool]:
        """One module's tensors by their whole names, and whether they are codes."""
        layout = self.layout_for_experts(stacks)
        entries: Entries = {}
        for stack in stacks:
            entries |= self._stack_as_floats(stack) if layout is None else self._stack_as_codes(layout, stack)
        return entries, layout is not None

    def _stack_as_codes(self, layout: Layout, stack: SavedStack) -> Entries:
        store, layers, rows, tensors = stack.store, stack.layers or [], stack.rows, {}
        format, (_, n, k), block = store.format, store.shape, store.format.scale_block[0]
        self.experts[layout] += layers
        for (expert,), parts in matrices(store.parts, store.shape):
            plain = format.unpack(parts, (n, k)).map(torch.Tensor.cpu)
            factor, zero_point = plain.global_scale, plain.zero_point
            for first, layer in zip(range(0, n, rows), layers, strict=True):
                # safetensors takes no two tensors from one allocation.
                own = Parts(
                    plain.data[first : first + rows],
                    plain.scale[first // block : (first + rows) // block],
                    factor if factor is None or factor.dim() == 0 else factor[first],
                    zero_point=None if zero_point is None else zero_point[first : first + rows],
                ).map(torch.clone)
                name = layer.replace("*", str(expert))
                for leaf, tensor in self._write(name, layout, own, store, stack.dtype).items():
                    tensors[f"{name}.{leaf}"] = tensor
        return tensors

    def _stack_as_floats(self, stack: SavedStack) -> Entries:
        owner, _, leaf = stack.name.rpartition(".")
        return {
            f"{owner}.{EXACT * key.startswith(EXACT)}{_state.stack_key(leaf, key.removeprefix(EXACT))}": entry
            for key, entry in self._add_floats(stack.name, stack.store, stack.dtype).items()
        }

    def _add_floats(self, name: str, store: Store, dtype: torch.dtype) -> Entries:
        """For a weight that the format cannot hold. Any library reads values, and pytk quantises them."""
        self.float_layers[name], values = store.format.key, store.read(dtype)
        again = Store.of_values(store.format, values, store.transposed, store.name)
        pairs = zip(again.parts.present().values(), store.parts.present().values(), strict=True)
        is_exact = again.has_layout_of(store) and all(
            torch.equal(as_integers(first), as_integers(second)) for first, second in pairs
        )
        exact = {} if is_exact else {EXACT + key: entry for key, entry in _state.entries(store).items()}
        return {"weight": values.cpu(), **exact}

    def finish(self, layers: list[str], float_experts: list[str]) -> Config:
        """Gives the configuration. `layers` are all that another library might take to be quantised."""
        quantized = {name for names in self.layers.values() for name in names}
        config = self._config([name for name in layers if name not in quantized], float_experts)
        record = {"version": RECORD_VERSION, "float_layers": self.float_layers, "global_scales": {}}
        return config | {"pytk": record | config.get("pytk", {})}
