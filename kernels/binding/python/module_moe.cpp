// pytk.moe and pytk.route, once pytk/_moe has checked their arguments.
#include "binding/call/aliasing.h"
#include "binding/moe/layer.h"
#include "binding/python/arguments.h"
#include "binding/python/module.h"
#include "binding/runtime/builtin.h"

namespace pytk {
namespace {

// A GEMM's keywords, N, K and how x is quantised.
void read_product(const py::tuple& given, Product& product) {
  GemmArguments(given[0].ptr()).read(product.call);
  product.n = given[1].cast<int>(), product.k = given[2].cast<int>();
  product.quantizing = Quantizing(given[3].cast<int>());
}

// The fields of pytk._moe.run.Launch.
void read_moe(const py::tuple& given, MoeCall& moe) {
  moe.x = read_optional(given[0], "x"), moe.ids = read_optional(given[1], "expert_ids");
  moe.weights = read_optional(given[2], "expert_weights"), moe.map = read_optional(given[3], "expert_map");
  moe.out = read_optional(given[4], "out");
  read_product(given[5], moe.first);
  read_product(given[6], moe.second);
  moe.activation = {ActivationKind(given[7].cast<int>()), given[8].cast<bool>()};
  if (!given[9].is_none()) moe.path = MoePath(given[9].cast<int>());
}

// By product, what the kernels cannot address.
std::vector<Copies> copies_of(const MoeCall& moe) {
  return {ProductLayout(moe, moe.first).layout.copies, ProductLayout(moe, moe.second).layout.copies};
}

// It launches nothing, and returns the copies, unless there are none.
std::vector<Copies> launch_moe(const py::tuple& given) {
  MoeCall moe{};
  read_moe(given, moe);
  if (auto copies = copies_of(moe); !copies[0].empty() || !copies[1].empty()) return copies;
  const Device& device = *hopper_of(moe.x);
  const DeviceGuard guard(device);
  Launcher dry(Machine::of(device));
  const MoePath path = choose_path(moe, dry.machine);
  run_moe(moe, path, dry);
  const torch::Owned workspace = torch::new_empty(given[0].ptr(), {dry.workspace_bytes}, DType::uint8);
  Launcher launcher(device, torch::current_stream(device.ordinal),
                    read_optional(workspace.get(), "the workspace").data);
  torch::mark_written(given[4].ptr());
  run_moe(moe, path, launcher);
  return {};
}

py::tuple explain_moe(const py::tuple& given) {
  MoeCall moe{};
  read_moe(given, moe);
  const Device* device = hopper_of(moe.x);
  std::optional<DeviceGuard> guard;
  if (device) guard.emplace(*device);
  Launcher dry(device ? Machine::of(*device)
                      : Machine::modelled(Machine::h100_sms, Machine::h100_bytes_per_us));
  const MoePath path = choose_path(moe, dry.machine);
  run_moe(moe, path, dry);
  return py::make_tuple(int(path), dry.kernels, dry.gemms, dry.workspace_bytes, copies_of(moe));
}

void check_out(py::handle out_object, const std::vector<std::pair<std::string, py::handle>>& inputs) {
  const Tensor out = read_optional(out_object, "out");
  check_own_memory(out);
  for (const auto& [name, input] : inputs) check_apart(out, read_optional(input, name.c_str()));
}

void choose_top_k(py::handle logits_object, py::handle bias_object, py::handle ids, py::handle weights,
                  int groups, int top_groups, bool is_sigmoid, bool normalizes, float scale) {
  const Tensor logits = read_optional(logits_object, "logits"),
               bias = read_optional(bias_object, "choice_bias"), chosen = read_optional(ids, "ids");
  const TopKGlobals globals{
      .logits = reinterpret_cast<const float*>(logits.data),
      .choice_bias =
          bias ? Factors{.data = bias.data, .row_stride = bias.strides[0], .type = bias.type} : Factors{},
      .ids = reinterpret_cast<int32_t*>(chosen.data),
      .weights = reinterpret_cast<float*>(read_optional(weights, "weights").data),
      .tokens = int(logits.sizes[0]),
      .experts = int(logits.sizes[1]),
      .top_k = int(chosen.sizes[-1]),
      .groups = groups,
      .top_groups = top_groups,
      .is_sigmoid = is_sigmoid,
      .normalizes = normalizes,
      .scale = scale};
  const Device& device = *hopper_of(logits);
  const DeviceGuard guard(device);
  const int warps = globals.experts <= max_experts / top_k_warps ? top_k_warps : 1;
  static const Kernel& kernel = builtin_kernel("choose_top_k");
  kernel.launch(
      device, torch::current_stream(device.ordinal),
      {ceil_div(globals.tokens, warps), 1, true, 32 * warps, 4 * warps * (2 * globals.experts + groups)},
      &globals);
}

}  // namespace

void bind_moe(py::module_& module) {
  module.def("_launch_moe", launch_moe);
  module.def("_explain_moe", explain_moe);
  module.def("_check_out", check_out);
  module.def("_choose_top_k", choose_top_k);
  module.attr("_max_experts") = max_experts;
}

}  // namespace pytk
