// pytk.moe and pytk.route.
#include <cstring>

#include "binding/call/aliasing.h"
#include "binding/moe/layer.h"
#include "binding/python/layers.h"
#include "binding/runtime/builtin.h"

namespace pytk {
namespace {

// The fields of pytk._moe.run.Launch.
void read_moe(const py::tuple& given, MoeCall& moe) {
  moe.x = read_optional(given[0], "x"), moe.ids = read_optional(given[1], "expert_ids");
  moe.weights = read_optional(given[2], "expert_weights"), moe.map = read_optional(given[3], "expert_map");
  moe.out = read_optional(given[4], "out");
  Launchable(given[5], given[0], py::none()).read(moe.first);
  Launchable(given[6], given[0], py::none()).read(moe.second);
  moe.activation = {ActivationKind(given[7].cast<int>()), given[8].cast<bool>()};
  if (!given[9].is_none()) moe.path = MoePath(given[9].cast<int>());
}

// By product, what the kernels cannot address.
std::vector<Copies> copies_of(const MoeCall& moe) {
  return {ProductLayout(moe, moe.first).layout.copies, ProductLayout(moe, moe.second).layout.copies};
}

void launch(const MoeCall& moe, py::handle out) {
  const Device& device = *hopper_of(moe.x);
  const DeviceGuard guard(device);
  Launcher dry(Machine::of(device));
  const MoePath path = choose_path(moe, dry.machine);
  run_moe(moe, path, dry);
  torch::mark_written(out.ptr());
  launch_after(dry, device, out, [&](Launcher& launcher) { run_moe(moe, path, launcher); });
}

// Python has checked the call. It launches nothing, and returns the copies, unless there are none.
std::vector<Copies> launch_moe(const py::tuple& given) {
  MoeCall moe{};
  read_moe(given, moe);
  if (auto copies = copies_of(moe); !copies[0].empty() || !copies[1].empty()) return copies;
  launch(moe, given[4]);
  return {};
}

bool has_usual_weights(const MoeCall& moe) {
  const Product &first = moe.first, &second = moe.second;
  for (const Product* product : {&first, &second}) {
    const Tensor &w = product->call.w.data, &bias = product->call.epilogue.bias;
    if (w.dims() != 3 || w.numel() == 0 || w.sizes[0] > max_experts || w.sizes[0] != moe.experts() ||
        (bias && bias.sizes != Dims{w.sizes[0], product->n}))
      return false;
  }
  const bool is_gated = moe.activation.is_gated();
  return first.k == moe.x.sizes[-1] && second.n == first.k && first.n == int64_t{second.k} * (1 + is_gated) &&
         (is_gated || !moe.activation.interleaved);
}

bool has_usual_choices(const MoeCall& moe) {
  const Tensor &x = moe.x, &ids = moe.ids, &weights = moe.weights, &map = moe.map;
  if (!ids || !weights || ids.dims() == 0 || ids.numel() == 0 || ids.numel() > max_pairs) return false;
  const bool are_wide = ids.type == DType::other && std::strcmp(ids.other_type, "torch.int64") == 0;
  return (are_wide || ids.type == DType::int32) && is_beside(ids, x, ids.sizes[-1]) &&
         is_wide_float(weights.type) && is_beside(weights, x, ids.sizes[-1]) &&
         (!map || (map.type == DType::int32 && map.place == x.place && map.dims() == 1 && map.numel() > 0 &&
                   map.numel() <= max_extent && !map.negated));
}

bool has_usual_out(const MoeCall& moe) {
  const Tensor& out = moe.out;
  if ((out.type != moe.x.type && out.type != DType::fp32) || !is_beside(out, moe.x, moe.first.k))
    return false;
  check_own_memory(out);
  for (const Tensor* input : {&moe.x, &moe.ids, &moe.weights, &moe.map}) check_apart(out, *input);
  for (const Product* product : {&moe.first, &moe.second}) {
    for (const Tensor* input : product->call.other_inputs()) check_apart(out, *input);
  }
  return true;
}

// The whole call, for arguments as they came. See layers.h.
py::object warm_moe(py::handle x, py::handle gate_up, py::handle down, py::handle ids, py::handle weights,
                    py::object out, py::handle activation, py::handle gate_up_bias, py::handle down_bias,
                    py::handle map, py::handle interleaved) {
  if (gate_up.is_none() || down.is_none() || activation.is_none() || !PyBool_Check(interleaved.ptr()))
    return py::none();
  MoeCall moe{};
  Dims sizes;
  const bool is_usual = passes([&] {
    const Launchable first(gate_up, x, gate_up_bias), second(down, x, down_bias);
    Inputs inputs{x, ids, weights, out, map};
    inputs.add(first), inputs.add(second);
    if (inputs.need_dispatcher()) return false;
    first.read(moe.first), second.read(moe.second);
    moe.x = moe.first.call.x.data, sizes = moe.x.sizes;
    if (!is_wide_float(moe.x.type) || size_of(moe.x.type) != 2 || sizes.count == 0 || !hopper_of(moe.x))
      return false;
    moe.ids = read_optional(ids, "expert_ids"), moe.weights = read_optional(weights, "expert_weights");
    moe.map = read_optional(map, "expert_map"), moe.out = read_optional(out, "out");
    moe.activation = {ActivationKind(activation.cast<int>()), interleaved.ptr() == Py_True};
    if (!has_usual_weights(moe) || !has_usual_choices(moe) || (moe.out && !has_usual_out(moe))) return false;
    for (Tensor* tensor : {&moe.x, &moe.ids, &moe.weights, &moe.out}) {
      if (*tensor && !(*tensor = as_rows(*tensor))) return false;
    }
    const auto copies = copies_of(moe);
    return copies[0].empty() && copies[1].empty();
  });
  if (!is_usual) return py::none();
  if (!moe.out) {
    out = stolen(torch::new_empty(x.ptr(), sizes, moe.x.type));
    moe.out = as_rows(read_optional(out, "out"));
  }
  launch(moe, out);
  return out;
}

py::tuple explain_moe(const py::tuple& given) {
  MoeCall moe{};
  read_moe(given, moe);
  Launcher dry(machine_to_explain(moe.x));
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
  module.def("_moe", warm_moe);
  module.def("_launch_moe", launch_moe);
  module.def("_explain_moe", explain_moe);
  module.def("_check_out", check_out);
  module.def("_choose_top_k", choose_top_k);
  module.attr("_max_experts") = max_experts;
  module.attr("_max_pairs") = max_pairs;
}

}  // namespace pytk
