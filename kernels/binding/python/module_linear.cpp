// pytk.linear, the layers' forward and pytk.rms_norm_quantize, each as one call.
#include "binding/call/aliasing.h"
#include "binding/linear/joining.h"
#include "binding/python/layers.h"

namespace pytk {
namespace {

using py::handle;

// The arguments of `_linear`, as pytk/_C.pyi describes them.
struct LinearArguments {
  handle x;
  const py::tuple &weights, &biases;
  handle x_scale, activation, residual, out, dtype, narrow, quantizing;
  bool may_round_product;
};

// Each step says whether the call is still one that the kernels take.
class LinearReader {
 public:
  explicit LinearReader(const LinearArguments& given) : given(given) {}

  bool read() { return read_weights() && read_x() && read_result() && read_out(); }

  LinearCall linear;
  Tensor x;  // with its own dimensions
  Dims out_sizes;

 private:
  bool read_weights() {
    if (given.weights.size() > most_joined || given.biases.size() != given.weights.size()) return false;
    Inputs inputs{given.x, given.x_scale, given.residual, given.out};
    std::optional<Launchable> weights[most_joined];
    const int count = int(given.weights.size());
    for (int i = 0; i < count; ++i) {
      const handle fields = PyTuple_GET_ITEM(given.weights.ptr(), i);
      if (fields.is_none()) return false;
      inputs.add(weights[i].emplace(fields, given.x, PyTuple_GET_ITEM(given.biases.ptr(), i)));
    }
    if (count == 0 || inputs.need_dispatcher()) return false;
    linear.global_scales = {};
    const auto read_one = [&](int i, Product& product) {
      weights[i]->read(product);
      const Tensor& bias = product.call.epilogue.bias;
      return product.n > 0 && product.call.w.data.dims() == 2 && (!bias || bias.sizes == Dims{product.n});
    };
    if (!read_one(0, linear.product)) return false;
    for (int i = 1; i < count; ++i) {
      Product next;
      if (linear.product.n % weights[0]->row_unit || !read_one(i, next) || !append_weight(linear, next))
        return false;
    }
    return true;
  }

  bool read_x() {
    const Product& product = linear.product;
    Operand& operand = linear.product.call.x;
    x = operand.data;
    operand.data = as_rows(x);
    if (!operand.data || x.numel() == 0 || x.sizes[-1] != product.k || product.padded_k() != product.k)
      return false;
    if (given.x_scale.is_none())
      return is_wide_float(x.type) && (x.type != DType::fp32 || product.quantizing != Quantizing::none);
    if (product.quantizing == Quantizing::none || size_of(x.type) != 1) return false;
    read_scale(given.x_scale.ptr(), "x's scale", operand.scale);
    Tensor& scale = operand.scale.tensor;
    if (!scale || x.dims() == 2 || scale.numel() == 1) return true;
    return scale.dims() && is_beside(scale, x, scale.sizes[-1]) && (scale = as_rows(scale));
  }

  bool read_result() {
    if (given.activation.is_none() || given.quantizing.is_none()) return false;
    linear.activation = ActivationKind(given.activation.cast<int>());
    linear.may_round_product = given.may_round_product;
    const int halves = 1 + has_gate(linear.activation), cols = linear.product.n / halves;
    out_sizes = x.sizes, out_sizes.at[x.dims() - 1] = cols;
    linear.type = given.dtype.is_none() ? x.type : torch::read_dtype(given.dtype.ptr(), "out_dtype");
    if (linear.product.n % halves || !is_wide_float(linear.type)) return false;
    if (given.residual.is_none()) return true;
    const Tensor residual = read_optional(given.residual, "residual");
    return residual.type == linear.type && is_beside(residual, x, cols) &&
           (linear.residual = as_rows(residual));
  }

  bool read_out() {
    RowsOut& out = linear.out;
    out.quantizing = Quantizing(given.quantizing.cast<int>());
    const bool quantizes = out.quantizing != Quantizing::none;
    if (given.out.is_none()) {
      const DType type = quantizes ? torch::read_dtype(given.narrow.ptr(), "out_dtype") : linear.type;
      const int64_t cols = out_sizes[-1];
      out.values = view_of(Launcher::anywhere, type, {x.numel() / x.sizes[-1], cols}, {cols, 1});
      return !quantizes || is_fp8(type) || type == DType::int8;
    }
    const Tensor whole = read_optional(given.out, "out");
    if (quantizes || whole.type != linear.type || !is_beside(whole, x, out_sizes[-1]) ||
        !(out.values = as_rows(whole)))
      return false;
    if (x.place.kind == Place::meta) return true;
    const GemmCall& call = linear.product.call;
    check_own_memory(out.values);
    check_apart(out.values, call.x.data);
    for (const Tensor* input : call.other_inputs()) check_apart(out.values, *input);
    if (linear.residual) check_apart_or_same(out.values, linear.residual);
    return true;
  }

  const LinearArguments& given;
};

py::object launch_linear(const LinearArguments& given) {
  LinearReader reader(given);
  const Device* device = nullptr;
  if (!passes([&] { return reader.read() && (device = hopper_of(reader.x)); })) return py::none();
  const DeviceGuard guard(*device);
  Launcher dry(Machine::of(*device));
  if (!passes([&] { return run_linear(reader.linear, dry); })) return py::none();

  py::object out = py::reinterpret_borrow<py::object>(given.out);
  if (out.is_none()) {
    out = allocate_rows(given.x, reader.out_sizes, reader.linear.out);
  } else {
    torch::mark_written(out.ptr());
  }
  launch_after(dry, *device, given.x, [&](Launcher& launcher) { run_linear(reader.linear, launcher); });
  return out;
}

// The kernels, the GEMM's config and the workspace's bytes.
py::object explain_linear(const LinearArguments& given) {
  LinearReader reader(given);
  if (!passes([&] { return reader.read(); })) return py::none();
  Launcher dry(machine_to_explain(reader.x));
  if (!passes([&] { return run_linear(reader.linear, dry); })) return py::none();
  return py::make_tuple(dry.kernels, dry.gemms[0], dry.workspace_bytes);
}

template <auto Run>
void define_linear(py::module_& module, const char* name) {
  module.def(
      name,
      [](handle x, const py::tuple& weights, const py::tuple& biases, handle x_scale, handle activation,
         handle residual, handle out, handle dtype, handle narrow, handle quantizing,
         bool may_round_product) {
        return Run({x, weights, biases, x_scale, activation, residual, out, dtype, narrow, quantizing,
                    may_round_product});
      },
      py::arg("x"), py::arg("weights"), py::arg("biases"), py::arg("x_scale") = py::none(),
      py::arg("activation") = 0, py::arg("residual") = py::none(), py::arg("out") = py::none(),
      py::arg("dtype") = py::none(), py::arg("narrow") = py::none(), py::arg("quantizing") = 0,
      py::arg("may_round_product") = false);
}

// Python has checked the arguments. It gives the rows, and the sum or None.
py::object launch_rms_norm(handle x_object, handle weight_object, float eps, handle residual_object,
                           handle dtype, int quantizing) {
  const Tensor whole = read_optional(x_object, "x"), x = as_rows(whole),
               weight = as_rows(read_optional(weight_object, "weight"));
  const bool adds = !residual_object.is_none();
  const Tensor residual = adds ? as_rows(read_optional(residual_object, "residual")) : Tensor{};
  if (!x || !weight || bool(residual) != adds) return py::none();
  RowsOut out{{}, Quantizing(quantizing)}, sum{{}, Quantizing::none};
  out.values.type = torch::read_dtype(dtype.ptr(), "dtype"), sum.values.type = x.type;
  const py::tuple results = py::make_tuple(allocate_rows(x_object, whole.sizes, out),
                                           adds ? allocate_rows(x_object, whole.sizes, sum) : py::none());
  const Device& device = *hopper_of(x);
  const DeviceGuard guard(device);
  Launcher launcher(device, torch::current_stream(device.ordinal), nullptr);
  run_rms_norm(x, weight, eps, residual, sum.values, out, launcher);
  return results;
}

}  // namespace

void bind_linear(py::module_& module) {
  define_linear<launch_linear>(module, "_linear");
  define_linear<explain_linear>(module, "_explain_linear");
  module.def("_rms_norm", launch_rms_norm);
}

}  // namespace pytk
