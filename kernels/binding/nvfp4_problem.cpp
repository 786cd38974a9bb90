#include "nvfp4_problem.h"

#include "errors.h"

namespace pytk {
namespace {

// A row of prepacked pieces has 2K words, and the copy engine's coordinates are 32-bit.
constexpr int64_t max_nvfp4_k = 1'000'000'000;

constexpr char code_types[] = "packed e2m1 (torch.uint8 or torch.float4_e2m1fn_x2)";

void require_scales(const Tensor& codes, const Tensor& scales, const char* name) {
  if (!scales)
    fail<TypeError>(codes.name, " is packed e2m1, so it needs ", name, ": one e4m3 scale for each 16 values");
  if (scales.type != DType::e4m3)
    fail<TypeError>(name, " must be torch.float8_e4m3fn; got ", scales.type_str());
}

void check_batches(const GemmCall& call) {
  const Tensor &x = call.x, &w = call.w;
  const bool is_vector = call.function == Function::nvfp4_gemv, batched = w.dims() == 3;
  const char* rows = is_vector ? "M" : "N";
  if (w.dims() != 2 && !batched)
    fail<ValueError>(w.name, " must be [", rows, ", K/2] or [L, ", rows, ", K/2]; got shape ", w.sizes.str());
  const bool fits = batched ? x.dims() == (is_vector ? 2 : 3) && x.sizes[0] == w.sizes[0]
                            : (is_vector ? x.dims() == 1 : x.dims() > 0);
  if (fits) return;
  fail<ValueError>(x.name, " must be [",
                   batched     ? text(w.sizes[0], is_vector ? ", " : ", M, ")
                   : is_vector ? ""
                               : "..., ",
                   holds_codes(x.type) ? "K/2" : "K", "] since ", w.name, " has shape ", w.sizes.str(),
                   "; got shape ", x.sizes.str());
}

// PackedNvfp4 checks this too, but its tensors can be resized afterwards.
void check_prepacked(const GemmCall& call, const Problem& problem) {
  for (const auto& [tensor, piece] :
       {std::pair{&call.w, piece_code_bytes}, {&call.w_blocks, piece_scale_bytes}}) {
    Dims wanted = problem.batched ? Dims{problem.batches} : Dims{};
    wanted.push(ceil_div<int64_t>(problem.n, piece_rows));
    wanted.push(ceil_div<int64_t>(problem.k, nvfp4_slab) * piece);
    if (tensor->sizes != wanted) {
      fail<ValueError>("w is damaged: it was packed for N = ", problem.n, " and K = ", problem.k,
                       ", which needs shape ", wanted.str(), ", but holds ", tensor->sizes.str());
    }
  }
}

Nvfp4Layout read_layout(const Tensor& codes, const Tensor& scales, int64_t rows, const Problem& problem) {
  const int64_t blocks = problem.k / nvfp4_block, batches = problem.batches,
                flat = blocked_bytes(rows, problem.k);
  Dims like_codes = codes.sizes;
  like_codes.at[codes.dims() - 1] = blocks;
  if (scales.sizes == like_codes ||
      scales.sizes == (problem.batched ? Dims{batches, rows, blocks} : Dims{rows, blocks}))
    return Nvfp4Layout::linear;
  if (scales.sizes == Dims{batches * flat} || (problem.batched && scales.sizes == Dims{batches, flat}))
    return Nvfp4Layout::blocked;
  fail<ValueError>(scales.name, " has shape ", scales.sizes.str(), "; for ", codes.name, " of shape ",
                   codes.sizes.str(), " it must be ", like_codes.str(), ", one for each 16 values, or [",
                   batches * flat, "] in the blocked layout");
}

}  // namespace

int64_t blocked_bytes(int64_t rows, int64_t k) {
  return ceil_div<int64_t>(rows, atom_rows) * ceil_div<int64_t>(k, nvfp4_slab) * atom_bytes;
}

void check_nvfp4_types(const GemmCall& call) {
  const Tensor &x = call.x, &w = call.w;
  const ArgumentNames& names = names_of(call.function);
  if (!holds_codes(w.type)) fail<TypeError>(w.name, " must be ", code_types, "; got ", w.type_str());
  require_scales(w, call.w_blocks, names.w_blocks);
  if (holds_codes(x.type)) return require_scales(x, call.x_blocks, names.x_blocks);
  if (x.type != DType::fp16 && x.type != DType::bf16)
    fail<TypeError>(x.name, " must be torch.float16, torch.bfloat16 or ", code_types, "; got ", x.type_str());
  if (call.x_blocks) {
    fail<TypeError>(names.x_blocks, " is only for a packed ", x.name, ", and ", x.name, " is ", x.type_str(),
                    "; fold a factor into global_scale");
  }
}

void read_nvfp4_sizes(const GemmCall& call, Problem& problem) {
  const Tensor &x = call.x, &w = call.w;
  check_batches(call);
  problem.batched = w.dims() == 3;
  problem.n = call.prepacked ? call.prepacked->n : w.sizes[-2];
  problem.k = call.prepacked ? call.prepacked->k : 2 * std::min(w.sizes[-1], max_extent);
  if (problem.k > max_nvfp4_k)
    fail<ValueError>(w.name, " of shape ", w.sizes.str(), " is too large: K must be at most ", max_nvfp4_k);
  if (problem.k % nvfp4_block) {
    fail<ValueError>(
        w.name, " has K = ", problem.k, " (shape ", w.sizes.str(),
        ", two values to a byte); K must be a multiple of 16, since each group of 16 shares a scale");
  }
  const int64_t x_k = std::min(x.sizes[-1], max_extent) * (holds_codes(x.type) ? 2 : 1);
  if (x_k != problem.k) {
    fail<ValueError>(x.name, " has K = ", x_k, " (shape ", x.sizes.str(), ") but ", w.name,
                     " has K = ", problem.k, "; packed e2m1 holds two values in each element");
  }
}

void read_block_scales(const GemmCall& call, Problem& problem) {
  if (call.prepacked) check_prepacked(call, problem);
  problem.w_blocks =
      call.prepacked ? Nvfp4Layout::prepacked : read_layout(call.w, call.w_blocks, problem.n, problem);
  if (call.x_blocks) problem.x_blocks = read_layout(call.x, call.x_blocks, problem.m, problem);
}

}  // namespace pytk
