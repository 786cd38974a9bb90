"""One random call of pytk.moe or pytk.route, checked against the oracle."""

import moe_oracle
import torch
from inputs import SCALE_TYPES, Guarded, bits
from moe_oracle import GATED, UNGATED, Layer

import pytk
from pytk._moe.call import checked_call
from pytk._moe.run import PATHS, explain_moe, run_moe


def paths_of(call):
    """Every path that serves the call."""
    if not call.x.is_cuda:
        return [None]

    def serves(path):
        try:
            return explain_moe(call, path) is not None
        except ValueError as error:
            assert "does not serve" in str(error)
            return False

    return list(filter(serves, PATHS))


def check_every_path(layer, x, ids, weights, local_ids=None, out_dtype=None, **options):
    """It returns the paths that it took."""
    call = checked_call(x, layer.gate_up, layer.down, ids, weights, **layer.options | options)
    expected = layer.exact(x, ids if local_ids is None else local_ids, weights)
    for path in (paths := paths_of(call)):
        guarded = Guarded(*x.shape, device=x.device, dtype=out_dtype or x.dtype)
        run_moe(call, guarded.out, path)
        guarded.assert_untouched_outside()
        layer.assert_near(guarded.out, *expected)
        assert torch.equal(bits(guarded.out), bits(run_moe(call, torch.empty_like(guarded.out), path)))
    return paths


def _size(rng, limit):
    step = rng.choice([1, 8, 16, 16, 128, 128])
    return step * rng.randint(1, max(1, limit // 2 // step))


def _viewed(rng, t):
    """The same values with other strides."""
    kind = rng.randrange(4)
    if kind == 0:
        return t.mT.contiguous().mT
    return torch.nn.functional.pad(t, (0, rng.choice([3, 8])))[..., : t.shape[-1]] if kind == 1 else t


def check_moe(rng, device, limit):
    activation = rng.choice([*GATED, *GATED, *UNGATED])
    layer = Layer(
        rng.choice([1, 2, 5, 8, 40]), _size(rng, limit), _size(rng, limit // 2),
        rng.choice(moe_oracle.SCHEMES), device, rng.choice([torch.bfloat16, torch.float16]), activation,
        biased=rng.random() < 0.3, interleaved=activation in GATED and rng.random() < 0.2,
    )  # fmt: skip
    if layer.scheme is None:
        layer.gate_up, layer.down = _viewed(rng, layer.gate_up), _viewed(rng, layer.down)
    x, ids, weights = layer.inputs(round((limit / 3) ** rng.random()), rng.choice([1, 2, 3, 8, 11]))
    options, local_ids = {}, None
    if rng.random() < 0.3:
        ids = torch.randint_like(ids, -2, layer.experts + 2)
    elif rng.random() < 0.3:
        table = torch.randint(-1, layer.experts + 1, (2 * layer.experts,), dtype=torch.int32, device=device)
        ids = torch.randint_like(ids, len(table))
        options, local_ids = {"expert_map": table}, table[ids]
    ids, weights = ids.to(rng.choice([torch.int32, torch.int64])), weights.to(rng.choice(SCALE_TYPES))
    given = (_viewed(rng, t) for t in (x, ids, weights))
    check_every_path(layer, *given, local_ids, rng.choice([None, torch.float32]), **options)


def check_route(rng, device, limit):
    groups = rng.choice([None, None, 1, 4, 8, 37])
    size, hidden = rng.randint(1, 40 if groups else limit), _size(rng, limit)
    top_groups, experts = groups and rng.randint(1, groups), size * (groups or 1)
    top_k = rng.randint(1, min(size * (top_groups or 1), rng.choice([8, 8, 70])))
    dtype = rng.choice(SCALE_TYPES)
    x = torch.randn(round(100 ** rng.random()), hidden).to(device, dtype)
    weight = (2 * torch.randn(experts, hidden) / hidden**0.5).to(
        device, rng.choice([dtype, dtype, torch.float32])
    )
    options = {
        "scoring": rng.choice(["softmax", "sigmoid"]),
        "groups": groups,
        "top_groups": top_groups,
        "normalize": rng.random() < 0.5,
        "scale": rng.choice([1.0, 2.5]),
    }
    for name in "logit_bias", "choice_bias":
        if rng.random() < 0.5:
            options[name] = (0.3 * torch.randn(2 * experts)).to(device, rng.choice(SCALE_TYPES))[::2]
    routed = pytk.route(_viewed(rng, x), _viewed(rng, weight), top_k, **options)
    moe_oracle.assert_routed(*routed, x, weight, top_k, **options)
