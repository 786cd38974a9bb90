#include "binding/rowwise/row_pass.h"

#include <algorithm>

#include "binding/errors.h"

namespace pytk {
namespace {

constexpr int thread_cols = packet_cols * packets_per_thread;

RowPassGlobals pass_globals(const Tensor& from, const Tensor& residual, const RowsOut& out) {
  const Dims& sizes = out.values.sizes;
  if (std::max(sizes[0], sizes[1]) > max_extent)
    fail<ValueError>("a tensor of shape ", sizes.str(), " is too large");
  RowPassGlobals globals{};
  globals.wide = as_matrix(from), globals.residual = as_matrix(residual);
  globals.result = globals.narrow = as_matrix(out.values), globals.scale = as_matrix(out.scales);
  globals.batches = 1, globals.rows = int(sizes[0]), globals.cols = int(sizes[1]);
  globals.quantizing = out.quantizing;
  return globals;
}

// Where nothing needs a whole row, small blocks share it, so that a single token uses several SMs.
LaunchShape pass_shape(const RowPassGlobals& g, bool takes_whole_rows) {
  const int warps = ceil_div(g.cols, 32 * thread_cols);
  const int in_block = std::min(warps, takes_whole_rows ? most_row_threads / 32 : 4);
  return {g.rows,        1, true,
          32 * in_block, 0, takes_whole_rows ? 1 : std::min(ceil_div(warps, in_block), 1024)};
}

// What ends the name of the kernel for these rows. `others` are the pass's own matrices.
const char* kernel_mark(const RowPassGlobals& g, const LaunchShape& shape,
                        std::initializer_list<StridedMatrices> others) {
  const auto fits = [](const StridedMatrices& matrix) { return matrix.aligned || !matrix.data; };
  const bool has_one_span = int64_t{shape.threads} * shape.blocks_y * thread_cols >= g.cols;
  return has_one_span && g.wide.aligned && g.result.aligned && fits(g.residual) &&
                 std::ranges::all_of(others, fits)
             ? "_aligned"
             : "";
}

}  // namespace

void run_rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& residual, const Tensor& sum,
                  const RowsOut& out, Launcher& launcher) {
  const NormGlobals globals{pass_globals(x, residual, out), as_matrix(weight), as_matrix(sum), eps,
                            1.f / x.sizes[1]};
  const LaunchShape shape = pass_shape(globals, true);
  const char* mark = kernel_mark(globals, shape, {globals.weight, globals.sum});
  launcher.kernel(text("rms_norm_", torch_name(weight.type), "_", torch_name(x.type), mark), shape, &globals);
}

void run_finish(const Tensor& product, ActivationKind activation, const Tensor& residual, DType type,
                const RowsOut& out, Launcher& launcher) {
  Tensor gate = product;
  gate.sizes = out.values.sizes;
  Tensor up = gate;
  up.data += has_gate(activation) * gate.sizes[1] * size_of(gate.type);
  const FinishGlobals globals{pass_globals(gate, residual, out), activation, as_matrix(up)};
  const LaunchShape shape = pass_shape(globals, out.quantizing == Quantizing::row);
  const char* mark = kernel_mark(globals, shape, {globals.up});
  launcher.kernel(text("finish_rows_", torch_name(product.type), "_", torch_name(type), mark), shape,
                  &globals);
}

}  // namespace pytk
