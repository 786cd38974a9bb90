"""What a mixture of experts and its router should give, in float64 NumPy."""

import math
from dataclasses import dataclass, field

import layer_oracle
import numpy as np
import oracle
import torch
from inputs import E4M3

import pytk

SCHEMES = [None, *layer_oracle.ALL_SCHEMES]


def sigmoid(t):
    return 0.5 + 0.5 * np.tanh(t / 2)


def gelu_tanh(t):
    return t / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (t + 0.044715 * t**3)))


UNGATED = {
    "relu": lambda t: np.maximum(t, 0),
    "relu2": lambda t: np.maximum(t, 0) ** 2,
    "gelu": lambda t: t / 2 * (1 + np.vectorize(math.erf, otypes=[float])(t / math.sqrt(2))),
    "gelu_tanh": gelu_tanh,
    "silu": lambda t: t * sigmoid(t),
}
GATED = {
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "geglu": lambda gate, up: gelu_tanh(gate) * up,
    "swiglu_clamped": lambda gate, up: (
        np.minimum(gate, 7) * sigmoid(1.702 * np.minimum(gate, 7)) * (np.clip(up, -7, 7) + 1)
    ),
}


def random_experts(count, n, k, dtype, gain):
    """Neighbouring rows and blocks differ in size, so that a wrong scale shows."""
    blocks = 2 ** (2 * torch.rand(count, -(-n // 128), -(-k // 128)) - 1)
    sizes = blocks.repeat_interleave(128, 1)[:, :n].repeat_interleave(128, 2)[..., :k]
    return (torch.randn(count, n, k) * sizes * (0.5 + torch.rand(count, n, 1)) * gain / k**0.5).to(dtype)


@dataclass
class Layer:
    """Random weights, as pytk.moe's arguments and as the values that those stand for."""

    experts: int
    hidden: int
    inner: int
    scheme: str | None
    device: str
    dtype: torch.dtype = torch.bfloat16
    activation: str = "swiglu"
    biased: bool = False
    interleaved: bool = False
    options: dict = field(init=False)

    def __post_init__(self):
        width = self.inner * (2 if self.activation in GATED else 1)
        # Large enough products for the clamps to act.
        gain = 4 if self.activation == "swiglu_clamped" else 1
        floats = [
            random_experts(self.experts, width, self.hidden, self.dtype, gain),
            random_experts(self.experts, self.hidden, self.inner, self.dtype, 1),
        ]
        self._floats, self._values = floats, {}
        self.gate_up, self.down = (
            pytk.quantize_weight(w.to(self.device), self.scheme) if self.scheme else w.to(self.device)
            for w in floats
        )
        self.options = {"activation": self.activation, "interleaved": self.interleaved}
        if self.biased:
            self.options |= {
                name: torch.randn(self.experts, n).to(self.device, self.dtype)
                for name, n in (("gate_up_bias", width), ("down_bias", self.hidden))
            }

    def inputs(self, tokens, top_k):
        sizes = 2 ** (2 * torch.rand(tokens, 1) - 1) * (0.5 + (torch.arange(self.hidden) // 128 % 3) / 2)
        x = (torch.randn(tokens, self.hidden) * sizes).to(self.device, self.dtype)
        ids = torch.rand(tokens, max(self.experts, top_k)).argsort(1)[:, :top_k]
        return x, ids.to(self.device), (torch.rand(tokens, top_k) + 0.1).to(self.device)

    def __call__(self, x, ids, weights, out=None, **options):
        return pytk.moe(x, self.gate_up, self.down, ids, weights, out, **self.options | options)

    def values(self, which, expert):
        if (which, expert) not in self._values:
            matrix = self._floats[which][expert]
            self._values[which, expert] = (
                layer_oracle.stored_weight(matrix, self.scheme) if self.scheme else oracle.values(matrix)
            )
        return self._values[which, expert]

    def _bias(self, name, expert):
        return oracle.values(self.options[name][expert]) if self.biased else 0

    def _product(self, rows, which, expert, half):
        """It gives the variance of what the tensor cores and the rounding to 16 bits add, too."""
        matrix = self.values(which, expert)
        exact = rows @ matrix.T + self._bias(("gate_up_bias", "down_bias")[which], expert)
        dropped = 2.0 ** (-13 if "fp8" in str(self.scheme) else -20) * (np.abs(rows) @ np.abs(matrix).T)
        return exact, dropped**2 + oracle.spacing(exact, half) ** 2 / 12

    def _activate(self, product, noise):
        if self.activation in UNGATED:
            function, inputs, noises = UNGATED[self.activation], [product], [noise]
        else:
            function = GATED[self.activation]
            inputs, noises = (
                [t[:, ::2], t[:, 1::2]] if self.interleaved else np.split(t, 2, 1) for t in (product, noise)
            )
        hidden, variance = function(*inputs), 0
        for index, (t, size) in enumerate(zip(inputs, noises, strict=True)):
            moved = [function(*inputs[:index], t + s * size, *inputs[index + 1 :]) for s in (-2, 2)]
            variance += np.maximum(*((one - hidden) ** 2 for one in moved)) / 4
        return hidden, variance + 1e-12

    def _rounding_variance(self, hidden, half):
        variance = oracle.spacing(hidden, half) ** 2 / 12
        if self.scheme in (None, *layer_oracle.WITH_16_BIT_INPUT):
            return variance
        t, dtype = torch.from_numpy(hidden), torch.int8 if self.scheme == "int8" else E4M3
        scale = oracle.scale_of(t, dtype, "group" if "block" in self.scheme else "row")
        scale = oracle.full_scale(torch.from_numpy(scale), t)
        return (
            variance
            + (scale * (1 if dtype == torch.int8 else oracle.spacing(hidden / scale, E4M3))) ** 2 / 12
        )

    def exact(self, x, ids, weights):
        """The result with unrounded activations, and the standard deviation that rounding them gives it.

        Which way an activation rounds can turn on its last bits, so no oracle can follow that.
        """
        half = torch.bfloat16 if x.dtype == torch.float32 else x.dtype
        seen = layer_oracle.seen_input(x, self.scheme) if self.scheme and len(x) else oracle.values(x)
        ids, weights = ids.cpu().numpy(), oracle.values(weights)
        total, variance = np.zeros(x.shape), np.zeros(x.shape)
        for expert in np.unique(ids[(ids >= 0) & (ids < self.experts)]):
            tokens, slots = np.nonzero(ids == expert)
            product, noise = self._product(seen[tokens], 0, expert, half)
            hidden, noise = self._activate(product, np.sqrt(noise))
            result, own = self._product(hidden, 1, expert, half)
            carried = (noise + self._rounding_variance(hidden, half)) @ (self.values(1, expert) ** 2).T
            np.add.at(total, tokens, result * weights[tokens, slots, None])
            # A token that chose one expert twice has the same errors twice.
            repeats = (ids[tokens] == expert).sum(1, keepdims=True)
            np.add.at(variance, tokens, repeats * (own + carried) * weights[tokens, slots, None] ** 2)
        return total, np.sqrt(variance)

    def assert_output(self, out, x, ids, weights):
        """`ids` are local."""
        self.assert_near(out, *self.exact(x, ids, weights))

    def assert_near(self, out, exact, deviation):
        assert out.shape == exact.shape
        error, step = np.abs(oracle.values(out) - exact), oracle.spacing(exact, out.dtype) * (exact != 0)
        wrong = ~(error <= 6.5 * deviation + step)
        assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}"
        # Many errors that each pass could still add up to a bias.
        if np.count_nonzero(deviation) * min(self.inner / self.hidden, 1) > 1000:
            expected = np.sqrt(deviation**2 + step**2 / 12)
            assert np.sqrt(np.mean((error / np.maximum(expected, 1e-30))[deviation > 0] ** 2)) < 1.3


def assert_routed(
    ids, weights, x, weight, top_k, scoring="softmax", logit_bias=None, choice_bias=None, groups=None,
    top_groups=None, normalize=True, scale=1.0,
):  # fmt: skip
    """Where two keys are within fp32's error, either choice is right."""
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert ids.shape == weights.shape == (len(x), top_k)
    logits, size = oracle.gemm(x, weight, bias=0.0 if logit_bias is None else logit_bias)
    powers = np.exp(logits - logits.max(1, keepdims=True))
    scores = 1 / (1 + np.exp(-logits)) if scoring == "sigmoid" else powers / powers.sum(1, keepdims=True)
    keys = scores + (0 if choice_bias is None else oracle.values(choice_bias))
    relative = 2.0**-18 * (size.max(1) + 4)
    for token, chosen in enumerate(ids.cpu().numpy()):
        assert len(set(chosen)) == top_k and chosen.min() >= 0 and chosen.max() < len(weight)
        own, slack = keys[token], relative[token] * np.abs(keys[token]).max()
        rivals = np.ones(len(own), bool)
        if groups:
            totals = np.sort(own.reshape(groups, -1), 1)[:, -2:].sum(1)
            ranked = np.append(np.sort(totals)[::-1], -np.inf)
            used = np.unique(chosen // (len(own) // groups))
            assert len(used) <= top_groups and (totals[used] >= ranked[top_groups - 1] - 2 * slack).all()
            is_in = totals > ranked[top_groups] + 2 * slack
            is_in[used] = True
            rivals = np.repeat(is_in, len(own) // groups)
        rivals[chosen] = False
        assert (np.diff(own[chosen]) <= slack).all(), "the best must come first"
        assert own[chosen].min() >= own[rivals].max(initial=-np.inf) - slack
        wanted = scores[token, chosen] / (scores[token, chosen].sum() if normalize else 1) * scale
        np.testing.assert_allclose(oracle.values(weights[token]), wanted, rtol=2 * relative[token])
