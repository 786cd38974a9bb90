#include "binding/linear/linear.h"

#include <cmath>
#include <utility>

#include "binding/planner/planner.h"
#include "binding/runtime/builtin.h"

namespace pytk {
namespace {

// A GEMM with some of the layer's steps in its epilogue. A pass over its rows does the others.
struct Division {
  Workload work;
  ActivationKind activation;  // that is left for the pass, like the next two
  bool adds, quantizes;

  bool needs_pass() const { return activation != ActivationKind::none || adds || quantizes; }
};

class LinearRun {
 public:
  LinearRun(const LinearCall& linear, Launcher& launcher) : linear(linear), launcher(launcher) {}

  bool run() {
    const Product& product = linear.product;
    const Quantizing quantizing = call.x.scale.given ? Quantizing::none : product.quantizing;
    const Rows x = quantizing == Quantizing::none ? Rows{} : take_quantized_x();
    const SpreadGlobals spread = take_global_scales();
    take_residual_as_bias();
    call.epilogue.out_dtype = linear.type;
    const Problem problem = check_gemm(call);
    GemmLayout layout = lay_out(call, problem);
    if (!layout.copies.empty()) return false;

    Division division = fastest(Workload::of(call, problem, layout));
    if (x.values && gemm_should_quantize(division.work)) {
      division.work.x_is_float = true;
      launcher.drop_matrices();
      layout.float_x = as_matrix(product.call.x.data);
    } else if (x.values) {
      launcher.quantize(product.call.x.data, x, quantizing);
    }
    if (spread.by_row)
      launcher.kernel("spread_factors", {ceil_div(product.n, spread_threads), 1, true}, &spread);
    multiply(layout, division);
    return true;
  }

 private:
  Rows take_quantized_x() {
    const Product& product = linear.product;
    Rows x = launcher.rows(m, product.k, product.x_type(call.x.data.type), product.quantizing);
    x.values.place = x.scales.place = call.x.data.place;
    call.x.data = x.values, call.x.scale = {x.scales, 1, true};
    return x;
  }

  bool gemm_should_quantize(Workload work) const {
    const Tensor& floats = linear.product.call.x.data;
    if (!Family::any_quantizes_x(m) || size_of(floats.type) != 2 || !as_matrix(floats).aligned) return false;
    // pytk.tune keeps its winner under the workload of a quantised x.
    const Config* config = find_choice(work, launcher.machine, builtin_kernels());
    if (!config || config->is_tuned) return false;
    work.x_is_float = true;
    return find_choice(work, launcher.machine, builtin_kernels())->family->quantizes_x(m);
  }

  // They are spread afresh in each call, so that a graph follows weights that are loaded after its capture.
  SpreadGlobals take_global_scales() {
    SpreadGlobals spread = linear.global_scales;
    if (!spread.factors[0]) return spread;
    Tensor& by_row = call.epilogue.global_scale.tensor;
    const int n = linear.product.n;
    by_row.data = launcher.matrix(1, n, DType::fp32).data;
    by_row.sizes = {n, 1}, by_row.strides = {1, 1};
    spread.by_row = reinterpret_cast<float*>(by_row.data);
    return spread;
  }

  // One token's residual is a bias, which every kernel takes. A bias may not be the output, though.
  void take_residual_as_bias() {
    Tensor& bias = call.epilogue.bias;
    if (!residual || m > 1 || bias || linear.activation != ActivationKind::none ||
        residual.data == linear.out.values.data)
      return;
    bias = std::exchange(residual, {});
    bias.sizes = {bias.sizes[1]}, bias.strides = {bias.strides[1]};
  }

  Division fastest(const Workload& plain) const {
    const RowsOut& out = linear.out;
    const bool is_gated = has_gate(linear.activation), quantizes = out.quantizing != Quantizing::none;
    Division best{plain, linear.activation, bool(residual), quantizes};
    if (linear.activation == ActivationKind::none && !residual) return best;
    if (!linear.may_round_product) best.work.out_type = DType::fp32;
    double least = microseconds(best);
    const auto consider = [&](Features features, DType out_type, bool leaves_quantizing) {
      Division fused{plain, ActivationKind::none, false, leaves_quantizing};
      fused.work.features |= features, fused.work.out_type = out_type;
      if (const double time = microseconds(fused); time < least) least = time, best = fused;
    };
    if (is_gated && !residual) {
      consider(Feature::gate, linear.type, quantizes);
      if (out.quantizing == Quantizing::group)
        consider(Feature::gate | Feature::quantized_out, out.values.type, false);
    } else if (!is_gated && (!residual || (size_of(residual.type) == 2 && as_matrix(residual).aligned))) {
      consider(Feature::finish, linear.type, quantizes);
    }
    return best;
  }

  // Infinite where no kernel has that epilogue.
  double microseconds(const Division& division) const {
    const Config* config = find_choice(division.work, launcher.machine, builtin_kernels());
    if (!config) return INFINITY;
    if (!division.needs_pass()) return config->microseconds;
    constexpr double launch_us = 1.5;
    const Tensor& out = linear.out.values;
    const double row_bytes = double(product_cols(division)) * size_of(division.work.out_type) +
                             out.sizes[1] * (size_of(out.type) + division.adds * size_of(linear.type));
    return config->microseconds + launch_us + m * row_bytes / launcher.machine.bytes_per_us;
  }

  static int product_cols(const Division& division) {
    return division.work.n / (division.work.features & Feature::gate ? 2 : 1);
  }

  void multiply(GemmLayout& layout, const Division& division) {
    const RowsOut& out = linear.out;
    const Tensor product = division.needs_pass()
                               ? launcher.matrix(m, product_cols(division), division.work.out_type)
                               : out.values;
    layout.out = output_of(product);
    layout.fused = {.activation = linear.activation,
                    .out_scales = reinterpret_cast<float*>(out.scales.data),
                    .out_group_stride = out.scales ? out.scales.strides[1] : 0,
                    .residual = as_matrix(residual)};
    launcher.gemm(layout, division.work);
    if (division.activation == ActivationKind::none && !division.adds) {
      if (division.quantizes) launcher.quantize(product, out, out.quantizing);
      return;
    }
    run_finish(product, division.activation, division.adds ? residual : Tensor{}, linear.type, out, launcher);
  }

  const LinearCall& linear;
  Launcher& launcher;
  GemmCall call = linear.product.call;
  Tensor residual = linear.residual;
  const int64_t m = call.x.data.sizes[0];
};

}  // namespace

bool run_linear(const LinearCall& linear, Launcher& launcher) { return LinearRun(linear, launcher).run(); }

}  // namespace pytk
