import pytest
from inputs import assert_runs

pytestmark = pytest.mark.gpu


def test_memory_stays_flat_over_100_000_calls():
    """In a process of its own, so that nothing else moves the figures."""
    print(
        assert_runs(
            """
            import random, torch, pytk
            from inputs import E4M3

            pool = torch.zeros(1 << 24, device="cuda", dtype=E4M3)
            wide, scale, rng = pool.view(torch.bfloat16), torch.ones(1024, device="cuda"), random.Random(0)
            weights = [pytk.quantize_nvfp4(wide[: n * 256].view(n, 256)) for n in (64, 2000)]
            packed = [pytk.pack_nvfp4(codes, scales) for codes, scales, _ in weights]

            def somewhere(source, rows, cols):
                start = 16 * rng.randrange(1 << 18)
                return source[start : start + rows * cols].view(rows, cols)

            def run(calls):
                for call in range(calls):
                    m, n, k = rng.randint(1, 700), rng.randint(1, 700), 16 * rng.randint(1, 40)
                    if call % 4 == 0:
                        pytk.fp8_gemm(somewhere(pool, m, k), somewhere(pool, n, k), w_scale=scale[:n])
                    elif call % 4 == 1:
                        pytk.gemm(somewhere(wide, m, k + 1), somewhere(wide, k + 1, n).T)
                    elif call % 4 == 2:
                        pytk.quantize(somewhere(wide, m, k), E4M3, rng.choice(["row", "group", "tensor"]))
                    else:
                        pytk.nvfp4_gemm(somewhere(wide, rng.choice([m, m % 16 + 1]), 256), rng.choice(packed))
                torch.cuda.synchronize()
                host = int(open("/proc/self/statm").read().split()[1]) * 4096
                return host, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

            # Kernels load on first use, and the allocator finds its size.
            before, after = run(20_000), run(100_000)
            growth = [late - early for early, late in zip(before, after)]
            print("growth in bytes of host, allocated and reserved memory:", growth)
            assert growth[0] < 2 << 20 and growth[1] == 0 and growth[2] <= 2 << 20, growth
            """
        )
    )
