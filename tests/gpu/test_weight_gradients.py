"""Every kernel of a weight gradient in every cluster shape."""

import pytest
import torch
from every_kernel import GRADIENTS, check_every_config, configs, run_forced
from inputs import E4M3, Guarded, make_scale, normal, side_by_side

pytestmark = pytest.mark.gpu
every_gradient = pytest.mark.parametrize("gradient", GRADIENTS, ids=str)


@every_gradient
@pytest.mark.parametrize("ends", [None, [0, 1, 130, 130, 1100, 1356]], ids=["dense", "grouped"])
def test_ragged_gradients(gradient, ends):
    for m, n, max_sms in (403, 651, 6), (1, 9, None), (700, 1100, None):
        call, exact = gradient.call(m, n, 1400, ends, "cuda")
        for out_type in torch.float32, torch.bfloat16:
            check_every_config(call | {"max_sms": max_sms}, exact, out_type)


@every_gradient
@pytest.mark.parametrize("ends", [None, [130, 130, 4000]], ids=["dense", "grouped"])
@pytest.mark.parametrize("out_type", [torch.float32, torch.bfloat16, torch.float16])
def test_adding_to_the_output(gradient, ends, out_type):
    call, exact = gradient.call(403, 648, 4200, ends, "cuda")
    held = torch.randint(-99, 99, exact.shape).to("cuda", out_type)
    wanted = (torch.from_numpy(exact).cuda() + held).to(out_type)
    for max_sms in 5, None:
        guarded = Guarded(*exact.shape, device="cuda", dtype=out_type)
        call |= {"out": guarded.out, "accumulate": True, "max_sms": max_sms}
        for config in configs(call):
            guarded.out.copy_(held)
            run_forced(call, config)
            assert torch.equal(guarded.out, wanted), config.name
        guarded.assert_untouched_outside()


def test_group_scales_on_both_give_the_same_bits_in_every_tile():
    x, w = (normal(2, rows, 1024, device="cuda", dtype=E4M3) for rows in (403, 651))
    scales = {f"{name}_scale": side_by_side(1.1 * make_scale(t, "group")) for name, t in (("x", x), ("w", w))}
    call = {"x": x, "w": w, "bias": w[0, :, 0].float(), "batch_invariant": True, **scales}
    results = [(config.kernel, run_forced(call, config)) for config in configs(call)]
    assert {"group_scaled" in kernel for kernel, _ in results} == {False, True}
    assert all(torch.equal(out, results[0][1]) for _, out in results)
