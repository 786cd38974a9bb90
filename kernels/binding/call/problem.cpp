#include "binding/call/problem.h"

#include <algorithm>

#include "abi/small_m.h"
#include "binding/call/aliasing.h"
#include "binding/errors.h"
#include "binding/formats/format.h"
#include "binding/rowwise/quantize.h"

namespace pytk {
namespace {

void check_places(const GemmCall& call) {
  const Tensor& x = call.x.data;
  const auto check = [&](const Tensor* other) {
    if (*other && other->place != x.place) {
      fail<ValueError>(other->name, " is on ", other->place.str(), "; it must be on ", x.name, "'s device, ",
                       x.place.str());
    }
  };
  std::ranges::for_each(call.other_inputs(), check);
  check(&call.out);
  check(&call.epilogue.addend);
}

void check_groups(const Tensor& x, const Tensor& w, const Tensor& offsets) {
  if (x.dims() != 2) fail<ValueError>("x must be [rows, K]; got shape ", x.sizes.str());
  if (w.dims() != 3) fail<ValueError>("w must be [G, N, K]; got shape ", w.sizes.str());
  if (offsets.type != DType::int32) fail<TypeError>("offsets must be torch.int32; got ", offsets.type_str());
  if (offsets.sizes != Dims{w.sizes[0]}) {
    fail<ValueError>("offsets must have shape [", w.sizes[0], "], an end row for each matrix of w; got ",
                     offsets.sizes.str());
  }
}

void read_sizes(const GemmCall& call, Problem& problem) {
  const Tensor &x = call.x.data, &w = call.w.data;
  if (call.grouping) check_groups(x, w, call.grouping.offsets);
  problem.batched = w.dims() == 3 && !call.grouping;
  const auto [n, k] = call.w.format->read_sizes(call, problem.batched);
  problem.batches = problem.batched ? w.sizes[0] : 1;
  problem.m = x.sizes.product(problem.batched, x.dims() - 1), problem.n = n, problem.k = k;
  problem.x = {problem.batched, problem.batches, problem.m, k};
  problem.w = {w.dims() == 3, w.dims() == 3 ? w.sizes[0] : 1, n, k};
  problem.out_sizes = x.sizes;
  problem.out_sizes.at[x.dims() - 1] = call.epilogue.gated ? n / 2 : n;
}

void check_limits(const GemmCall& call, const Problem& problem) {
  const Tensor &x = call.x.data, &w = call.w.data;
  // Counted in the smallest tile, so that every kernel's tile numbers fit in 32 bits.
  const Dims tiles{
      problem.batches,
      ceil_div<int64_t>(std::min(problem.m, max_extent), 16) + (call.grouping ? problem.w.matrices + 1 : 0),
      ceil_div<int64_t>(std::min(problem.n, max_extent), call.options.x_is_vector ? gemv_rows : 32)};
  if (std::max({problem.m, problem.n, problem.k, tiles.product(0, 3)}) > max_extent) {
    fail<ValueError>(x.name, " of shape ", x.sizes.str(), " and ", w.name, " of shape ", w.sizes.str(),
                     " are too large: M, N, K and ",
                     "the number of 16 x 32 output tiles must each be at most ", max_extent);
  }
  if (x.type == DType::int8 && problem.k > max_int8_k) {
    fail<ValueError>("x and w have K = ", problem.k,
                     "; int8 sums could overflow int32 beyond K = ", max_int8_k);
  }
}

void check_factor_type(const Tensor& factors) {
  if (factors && !is_wide_float(factors.type)) {
    fail<TypeError>(factors.name, " must be torch.float32, torch.bfloat16 or torch.float16; got ",
                    factors.type_str());
  }
}

void check_one_factor(const Tensor& factor) {
  check_factor_type(factor);
  if (factor && factor.numel() != 1)
    fail<ValueError>(factor.name, " must have one element; got shape ", factor.sizes.str());
}

void read_scales(const GemmCall& call, Problem& problem) {
  const Tensor &x_scale = call.x.scale.tensor, &w_scale = call.w_factors().tensor, &bias = call.epilogue.bias;
  for (const Tensor* factors : {&x_scale, &w_scale, &bias}) check_factor_type(*factors);
  if (x_scale) {
    Dims leading = call.x.data.sizes;
    --leading.count;
    problem.x.scale = read_scale_shape(x_scale,
                                       {"M", problem.batched, false, problem.batches, problem.m, problem.k,
                                        problem.batched ? nullptr : &leading},
                                       ScaleOf::x);
  }
  ScaledOperand w{call.options.x_is_vector ? "M" : "N",
                  problem.w.is_stack,
                  bool(call.grouping),
                  problem.w.matrices,
                  problem.n,
                  problem.k,
                  nullptr};
  if (w_scale)
    problem.w.scale = read_scale_shape(w_scale, w, call.w.scale.given ? ScaleOf::w : ScaleOf::rows_of_w);
  w.grouped = false;  // one bias may serve every group
  if (bias) problem.bias = read_bias_shape(bias, w);
  check_one_factor(call.epilogue.out_scale.tensor);
  for (const auto& [scale, shape] : {std::pair{&x_scale, &problem.x.scale}, {&w_scale, &problem.w.scale}}) {
    if (shape->along_k() && !is_fp8(call.x.data.type)) {
      fail<ValueError>(scale->name, " has the shape of ", kind_name(shape->kind),
                       " scales, which need FP8 inputs; ", call.x.data.type_str(),
                       " takes tensor and row scales");
    }
    if (shape->along_k() && call.w.coded_scales) {
      fail<ValueError>(scale->name, " has the shape of ", kind_name(shape->kind),
                       " scales; with 4-bit weights it must be a tensor or row scale");
    }
  }
}

// Without this, the plain path would take such a call and leave these out.
void check_unit_arguments(const GemmCall& call, const Problem& problem) {
  const Epilogue& epilogue = call.epilogue;
  if (!call.options.unit) {
    if (epilogue.addend || epilogue.alpha.given || epilogue.beta.given || epilogue.gated)
      fail<TypeError>("no built-in kernel takes addend, alpha, beta or gated");
    return;
  }
  check_one_factor(epilogue.alpha.tensor);
  check_one_factor(epilogue.beta.tensor);
  Dims product = problem.out_sizes;
  product.at[product.count - 1] = problem.n;
  if (epilogue.addend && epilogue.addend.sizes != product) {
    fail<ValueError>(epilogue.addend.name, " must have the product's shape, ", product.str(), "; got ",
                     epilogue.addend.sizes.str());
  }
}

void check_weight_gradient(const GemmCall& call, const Problem& problem) {
  const Tensor& ends = call.grouping.k_ends;
  if (ends && (!problem.batched || ends.type != DType::int32 || ends.sizes != Dims{problem.batches} ||
               ends.negated || ends.span() != problem.batches))
    fail<ValueError>("k_ends must be contiguous int32, with an end for each batch of x and w");
  const Tensor& out = call.out;
  if (call.epilogue.accumulates && !(out && is_wide_float(out.type) && out.dims() == call.w.data.dims() &&
                                     strided_matrices(as_batch(out)).aligned))
    fail<ValueError>("accumulate needs a float out whose rows are aligned, and a multiple of 8 long");
}

DType choose_out_type(const GemmCall& call) {
  const Epilogue& epilogue = call.epilogue;
  const DType input = call.x.data.type;
  const char* adjusted_by = call.x.scale.given         ? call.x.scale_name
                            : call.w.scale.given       ? call.w.scale_name
                            : epilogue.out_scale.given ? "out_scale"
                            : epilogue.bias            ? "bias"
                                                       : nullptr;
  const bool exact_integers = input == DType::int8 && !adjusted_by;
  if (call.out && epilogue.out_dtype && call.out.type != *epilogue.out_dtype) {
    fail<TypeError>("out is ", call.out.type_str(), " but out_dtype is torch.",
                    torch_name(*epilogue.out_dtype), "; they must agree");
  }
  if (!call.out && !epilogue.out_dtype) return default_out_type(input, adjusted_by);
  const DType type = call.out ? call.out.type : *epilogue.out_dtype;
  if (is_fp8(type) || is_wide_float(type) || (type == DType::int32 && exact_integers)) return type;
  if (type == DType::int8 && call.options.unit) return type;
  const char* name = call.out ? "out" : "out_dtype";
  if (type == DType::int32 && input == DType::int8) {
    fail<TypeError>(name, " is torch.int32, which holds exact sums and takes no ", adjusted_by,
                    "; use a float type");
  }
  fail<TypeError>(name, " must be FP8, torch.bfloat16, torch.float16 or torch.float32",
                  exact_integers ? ", or torch.int32" : "", "; got ",
                  call.out ? call.out.type_str() : text("torch.", torch_name(type)));
}

void check_out(const GemmCall& call, const Problem& problem) {
  if (call.out.sizes != problem.out_sizes)
    fail<ValueError>("out must have shape ", problem.out_sizes.str(), "; got ", call.out.sizes.str());
  check_own_memory(call.out);
  check_apart(call.out, call.x.data);
  for (const Tensor* input : call.other_inputs()) {
    if (*input) check_apart(call.out, *input);
  }
  if (call.epilogue.addend) check_apart_or_same(call.out, call.epilogue.addend);
}

}  // namespace

DType default_out_type(DType input, bool adjusted) {
  if (input == DType::int8 && !adjusted) return DType::int32;
  return input == DType::fp16 || holds_codes(input) ? DType::fp16 : DType::bf16;
}

Problem check_gemm(const GemmCall& call) {
  Problem problem;
  call.w.format->check_types(call);
  check_places(call);
  read_sizes(call, problem);
  check_limits(call, problem);
  problem.w.variant = call.w.format->read_variant(call.w, problem.w);
  problem.x.variant = call.x.format->read_variant(call.x, problem.x);
  read_scales(call, problem);
  check_unit_arguments(call, problem);
  problem.out_type = choose_out_type(call);
  if (call.out) check_out(call, problem);
  check_weight_gradient(call, problem);
  return problem;
}

}  // namespace pytk
