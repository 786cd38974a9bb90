#include "dispatch.h"

#include <map>
#include <unordered_map>

#include "errors.h"
#include "globals.h"

namespace pytk {
namespace {

std::string builtin_unit_path;

Machine measure(const Device& device) {
  Machine machine{.sms = device.sms, .bytes_per_us = device.bytes_per_us};
  for (const Kernel& kernel : builtin_kernels()) {
    int* resident = machine.resident[kernel.info.blocks_per_sm];
    if (!kernel.info.gemm || resident[1]) continue;
    resident[1] = device.sms * kernel.info.blocks_per_sm;
    for (int size = 2; size <= max_cluster_size; ++size) {
      resident[size] = std::min(kernel.resident_clusters(device, size), resident[1] / size);
    }
  }
  return machine;
}

}  // namespace

// Planning takes longer than launching, so recent answers are kept, in a table that never grows.
Launches plan(const Device& device, const Workload& work, std::span<const Kernel> kernels) {
  struct Entry {
    const Device* device;
    const Kernel* kernels;
    Launches launches;
  };
  constexpr int slot_bits = 10;
  static Entry table[1 << slot_bits];
  uint64_t hash = device.ordinal + reinterpret_cast<uintptr_t>(kernels.data());
  for (int field : {work.m, work.n, work.k, work.batches, int(work.x_type), int(work.nvfp4),
                    int(work.accumulation), work.out_bytes}) {
    hash = (hash ^ field) * 0x9e3779b97f4a7c15;
  }
  Entry& entry = table[hash >> (64 - slot_bits)];
  if (entry.device != &device || entry.kernels != kernels.data() || entry.launches.whole() != work)
    entry = {&device, kernels.data(), ways_to_launch(work, machine_of(device), kernels).front()};
  return entry.launches;
}

void set_builtin_unit(std::string path) { builtin_unit_path = std::move(path); }

std::span<const Kernel> builtin_kernels() {
  static const std::vector<Kernel> kernels = load_unit(builtin_unit_path);
  return kernels;
}

const Kernel& builtin_kernel(const std::string& name) {
  static const auto by_name = [] {
    std::unordered_map<std::string, const Kernel*> kernels;
    for (const Kernel& kernel : builtin_kernels()) kernels[kernel.info.name] = &kernel;
    return kernels;
  }();
  const auto found = by_name.find(name);
  if (found == by_name.end()) fail<RuntimeError>("pytk: there is no built-in kernel ", name);
  return *found->second;
}

Workload workload_of(const GemmCall& call, const Problem& problem, const GemmLayout& layout) {
  const DType x_type = call.x_blocks ? DType::fp16 : call.x.type;
  return {.x_type = x_type,
          .w_type = call.w_blocks ? x_type : call.w.type,
          .nvfp4 = call.x_blocks   ? Nvfp4Operands::both
                   : call.w_blocks ? Nvfp4Operands::w
                                   : Nvfp4Operands::none,
          .accumulation = problem.scales_along_k()                  ? Accumulation::scaled
                          : is_fp8(call.x.type) && !call.fast_accum ? Accumulation::promoted
                                                                    : Accumulation::direct,
          .out_bytes = size_of(problem.out_type),
          .batches = int(layout.batches),
          .m = int(layout.m),
          .n = int(problem.n),
          .k = int(problem.k),
          .groups = layout.groups.count,
          .max_sms = call.max_sms,
          .w_transposed = layout.w_transposed,
          // Every tile shape sums K in the same order, so only a split can change a row's bits. Integers
          // never change.
          .may_split_k = !call.batch_invariant || call.x.type == DType::int8,
          .w_group_scales = problem.w_scale.kind == ScaleShape::group,
          .x_scales_copyable = layout.x_groups_by_slab().has_value(),
          .has_vectors = layout.bias.data || layout.x_scale.row_stride || layout.w_scale.row_stride,
          .blocked_scales = call.w_blocks && layout.w_blocks.layout == Nvfp4Layout::blocked,
          .permutes_k = call.x_blocks && !call.prepacked};
}

const Machine& machine_of(const Device& device) {
  static std::map<int, Machine> machines;
  const auto known = machines.find(device.ordinal);
  return known != machines.end() ? known->second
                                 : machines.emplace(device.ordinal, measure(device)).first->second;
}

void launch_gemm(const Device& device, CUstream stream, const GemmLayout& layout, const Workload& work,
                 const Launches* forced) {
  const DeviceGuard guard(device);
  const Launches launches = forced ? *forced : plan(device, work, builtin_kernels());
  for_each_launch(layout, launches, [&](const GemmLayout& part, const Config& config, Origin) {
    const auto launch = [&](const auto& globals) {
      config.kernel->launch(device, stream, config.launch_shape(), &globals);
    };
    work.nvfp4 == Nvfp4Operands::none ? launch(build_globals(part, config))
                                      : launch(build_nvfp4_globals(part, config));
  });
}

}  // namespace pytk
