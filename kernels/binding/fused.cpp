#include "fused.h"

#include "../abi/fusion.h"
#include "globals.h"
#include "torch_api.h"

namespace pytk {
namespace {

Factors one_factor(const Scale& scale) {
  return {.data = scale.tensor.data, .value = scale.value, .type = scale.tensor.type};
}

}  // namespace

void launch_fused(std::span<const Kernel> kernels, FusedCall call) {
  const FusedTraits& fused = call.gemm.fused = kernels.front().info.gemm->fused;
  if (call.gemm.out.type != fused.out_type || (call.c && call.c.type != fused.c_type))
    fail<TypeError>("the types of C and D in the plan's source are not the plan's");
  const Problem problem = check_gemm(call.gemm);
  const Device* device = hopper_of(call.gemm.x);
  const GemmLayout layout = lay_out(call.gemm, problem);
  if (!layout.copies.empty())
    fail<RuntimeError>("pytk: a plan's ", layout.copies[0].argument, " needs a copy");
  Workload work = workload_of(call.gemm, problem, layout);
  work.cluster = call.cluster;
  const DeviceGuard guard(*device);
  const CUstream stream = torch::current_stream(device->ordinal);
  for_each_launch(
      layout, plan(*device, work, kernels), [&](const GemmLayout& part, const Config& config, Origin at) {
        FusedGlobals globals{build_globals(part, config),
                             {{}, one_factor(call.alpha), one_factor(call.beta)}};
        if (const Tensor& c = call.c) {
          const int64_t skipped = (at.row * c.strides[1] + at.col * c.strides[2]) * size_of(c.type);
          globals.fusion.c = {c.data + skipped, c.strides[0], c.strides[1], c.strides[2]};
        }
        config.kernel->launch(*device, stream, config.launch_shape(), &globals);
      });
}

}  // namespace pytk
