#include "problem.h"

#include <algorithm>

#include "errors.h"
#include "nvfp4_problem.h"
#include "overlap.h"

namespace pytk {
namespace {

void check_input_types(const GemmCall& call) {
  for (const Tensor* input : {&call.x, &call.w}) {
    if (is_fp8(input->type)) continue;
    const bool gemm_takes_it =
        input->type == DType::fp16 || input->type == DType::bf16 || input->type == DType::int8;
    if (call.function == Function::fp8_gemm) {
      fail<TypeError>(input->name, " must be torch.float8_e4m3fn or torch.float8_e5m2; got ",
                      input->type_str(), gemm_takes_it ? ", which pytk.gemm takes" : "");
    }
    if (!gemm_takes_it) {
      fail<TypeError>(input->name, " must be FP8, torch.float16, torch.bfloat16 or torch.int8; got ",
                      input->type_str());
    }
  }
  if (call.x.type != call.w.type && !(is_fp8(call.x.type) && is_fp8(call.w.type))) {
    fail<TypeError>("x is ", call.x.type_str(), " and w is ", call.w.type_str(),
                    "; they must have one type, or both be FP8");
  }
}

void check_places(const GemmCall& call) {
  for (const Tensor* other : {&call.w, &call.out, &call.bias, &call.offsets, &call.x_scale.tensor,
                              &call.w_scale.tensor, &call.out_scale.tensor, &call.x_blocks, &call.w_blocks}) {
    if (*other && other->place != call.x.place) {
      fail<ValueError>(other->name, " is on ", other->place.str(), "; it must be on ", call.x.name,
                       "'s device, ", call.x.place.str());
    }
  }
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
  const Tensor &x = call.x, &w = call.w;
  if (call.offsets) check_groups(x, w, call.offsets);
  if (w.dims() != 2 && w.dims() != 3)
    fail<ValueError>("w must be [N, K] or [L, N, K]; got shape ", w.sizes.str());
  if (x.dims() == 0) fail<ValueError>("x must be [..., K]; got a tensor with no dimensions");
  problem.batched = w.dims() == 3 && !call.offsets;
  if (problem.batched && (x.dims() != 3 || x.sizes[0] != w.sizes[0])) {
    fail<ValueError>("x must be [L, M, K] with L = ", w.sizes[0], " since w has shape ", w.sizes.str(),
                     "; got shape ", x.sizes.str());
  }
  if (x.sizes[-1] != w.sizes[-1]) {
    fail<ValueError>("x has K = ", x.sizes[-1], " (shape ", x.sizes.str(), ") but w has K = ", w.sizes[-1],
                     " (shape ", w.sizes.str(), "); w must be [N, K]",
                     x.sizes[-1] == w.sizes[-2] ? ": pass w.mT" : "");
  }
  problem.n = w.sizes[-2];
  problem.k = x.sizes[-1];
}

void count_rows(const GemmCall& call, Problem& problem) {
  const Tensor &x = call.x, &w = call.w;
  problem.batches = problem.batched ? w.sizes[0] : 1;
  problem.w_matrices = w.dims() == 3 ? w.sizes[0] : 1;
  problem.m = x.sizes.product(problem.batched, x.dims() - 1);
  problem.out_sizes = x.sizes;
  problem.out_sizes.at[x.dims() - 1] = call.fused.gated ? problem.n / 2 : problem.n;

  // Counted in the smallest tile, so that every kernel's tile numbers fit in 32 bits.
  const Dims tiles{
      problem.batches,
      ceil_div<int64_t>(std::min(problem.m, max_extent), 16) + (call.offsets ? problem.w_matrices + 1 : 0),
      ceil_div<int64_t>(std::min(problem.n, max_extent),
                        call.function == Function::nvfp4_gemv ? gemv_rows : 32)};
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

void read_scales(const GemmCall& call, Problem& problem) {
  for (const Tensor* factors :
       {&call.x_scale.tensor, &call.w_scale.tensor, &call.out_scale.tensor, &call.bias}) {
    if (*factors && !is_wide_float(factors->type)) {
      fail<TypeError>(factors->name, " must be torch.float32, torch.bfloat16 or torch.float16; got ",
                      factors->type_str());
    }
  }
  Dims leading = call.x.sizes;
  --leading.count;
  const ScaledOperand x{"M",
                        problem.batched,
                        false,
                        problem.batches,
                        problem.m,
                        problem.k,
                        problem.batched ? nullptr : &leading};
  ScaledOperand w{call.function == Function::nvfp4_gemv ? "M" : "N",
                  call.w.dims() == 3,
                  bool(call.offsets),
                  problem.w_matrices,
                  problem.n,
                  problem.k,
                  nullptr};
  if (call.x_scale.tensor) problem.x_scale = read_scale_shape(call.x_scale.tensor, x, ScaleOf::x);
  if (call.w_scale.tensor)
    problem.w_scale =
        read_scale_shape(call.w_scale.tensor, w, call.is_nvfp4() ? ScaleOf::rows_of_w : ScaleOf::w);
  w.grouped = false;  // one bias may serve every group
  if (call.bias) problem.bias = read_bias_shape(call.bias, w);
  if (call.out_scale.tensor && call.out_scale.tensor.numel() != 1) {
    fail<ValueError>("out_scale must have one element; got shape ", call.out_scale.tensor.sizes.str());
  }
  for (const auto& [name, shape] : {std::pair{"x_scale", problem.x_scale}, {"w_scale", problem.w_scale}}) {
    if (shape.along_k() && !is_fp8(call.x.type)) {
      fail<ValueError>(name, " has the shape of ", kind_name(shape.kind), " scales, which need FP8 inputs; ",
                       call.x.type_str(), " takes tensor and row scales");
    }
  }
}

DType choose_out_type(const GemmCall& call) {
  if (call.fused.out_type != DType::other) return call.fused.out_type;
  const char* adjusted_by = call.x_scale.given     ? "x_scale"
                            : call.w_scale.given   ? "w_scale"
                            : call.out_scale.given ? "out_scale"
                            : call.bias            ? "bias"
                                                   : nullptr;
  const bool exact_integers = call.x.type == DType::int8 && !adjusted_by;
  if (call.out && call.out_dtype && call.out.type != *call.out_dtype) {
    fail<TypeError>("out is ", call.out.type_str(), " but out_dtype is torch.", torch_name(*call.out_dtype),
                    "; they must agree");
  }
  if (!call.out && !call.out_dtype) return default_out_type(call.x.type, adjusted_by);
  const DType type = call.out ? call.out.type : *call.out_dtype;
  if (is_fp8(type) || is_wide_float(type) || (type == DType::int32 && exact_integers)) return type;
  const char* name = call.out ? "out" : "out_dtype";
  if (type == DType::int32 && call.x.type == DType::int8) {
    fail<TypeError>(name, " is torch.int32, which holds exact sums and takes no ", adjusted_by,
                    "; use a float type");
  }
  fail<TypeError>(name, " must be FP8, torch.bfloat16, torch.float16 or torch.float32",
                  exact_integers ? ", or torch.int32" : "", "; got ",
                  call.out ? call.out.type_str() : text("torch.", torch_name(type)));
}

}  // namespace

const ArgumentNames& names_of(Function function) {
  static constexpr ArgumentNames names[] = {{"x", "w", "w_scale"},
                                            {"x", "w", "w_scale"},
                                            {"x", "w", "global_scale", "x_scale", "w_scale"},
                                            {"b", "a", "global_scale", "b_scale", "a_scale"},
                                            {"A", "B", "B_scale", nullptr, nullptr, "A_scale"},
                                            {"B", "A", "A_scale", nullptr, nullptr, "B_scale"}};
  return names[int(function)];
}

DType default_out_type(DType input, bool adjusted) {
  if (input == DType::int8 && !adjusted) return DType::int32;
  return input == DType::fp16 || holds_codes(input) ? DType::fp16 : DType::bf16;
}

Problem check_gemm(const GemmCall& call) {
  Problem problem;
  call.is_nvfp4() ? check_nvfp4_types(call) : check_input_types(call);
  check_places(call);
  call.is_nvfp4() ? read_nvfp4_sizes(call, problem) : read_sizes(call, problem);
  count_rows(call, problem);
  if (call.is_nvfp4()) read_block_scales(call, problem);
  read_scales(call, problem);
  problem.out_type = choose_out_type(call);
  if (call.out) {
    if (call.out.sizes != problem.out_sizes) {
      fail<ValueError>("out must have shape ", problem.out_sizes.str(), "; got ", call.out.sizes.str());
    }
    check_no_overlap(call.out,
                     {&call.x, &call.w, &call.bias, &call.offsets, &call.x_scale.tensor, &call.w_scale.tensor,
                      &call.out_scale.tensor, &call.x_blocks, &call.w_blocks});
  }
  return problem;
}

}  // namespace pytk
