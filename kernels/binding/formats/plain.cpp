// Operands whose elements the tensor cores take as they are: FP8, fp16, bf16 and int8.
#include "binding/errors.h"
#include "binding/formats/format.h"

namespace pytk {
namespace {

void check_type(const Tensor& input, bool only_fp8) {
  if (is_fp8(input.type)) return;
  const bool gemm_takes_it =
      input.type == DType::fp16 || input.type == DType::bf16 || input.type == DType::int8;
  if (only_fp8) {
    fail<TypeError>(input.name, " must be torch.float8_e4m3fn or torch.float8_e5m2; got ", input.type_str(),
                    gemm_takes_it ? ", which pytk.gemm takes" : "");
  }
  if (!gemm_takes_it) {
    fail<TypeError>(input.name, " must be FP8, torch.float16, torch.bfloat16 or torch.int8; got ",
                    input.type_str());
  }
}

class PlainFormat final : public Format {
 public:
  PlainFormat() : Format({.name = plain_format, .decoding_factor = 1}) {}

  const Format& format_of_x(const Tensor&) const override { return *this; }

  void check_types(const GemmCall& call) const override {
    const Tensor &x = call.x.data, &w = call.w.data;
    check_type(x, call.options.only_fp8);
    check_type(w, call.options.only_fp8);
    if (x.type != w.type && !(is_fp8(x.type) && is_fp8(w.type))) {
      fail<TypeError>("x is ", x.type_str(), " and w is ", w.type_str(),
                      "; they must have one type, or both be FP8");
    }
    if (call.epilogue.global_scale.given) fail<TypeError>("a plain w has no global_scale; use w_scale");
  }

  MatrixShape read_sizes(const GemmCall& call, bool batched) const override {
    const Tensor &x = call.x.data, &w = call.w.data;
    check_plain_ranks(x, w, batched);
    if (x.sizes[-1] != w.sizes[-1]) {
      fail<ValueError>("x has K = ", x.sizes[-1], " (shape ", x.sizes.str(), ") but w has K = ", w.sizes[-1],
                       " (shape ", w.sizes.str(), "); w must be [N, K]",
                       x.sizes[-1] == w.sizes[-2] ? ": pass w.mT" : "");
    }
    return {w.sizes[-2], w.sizes[-1]};
  }
};

const PlainFormat format;

}  // namespace

void check_plain_ranks(const Tensor& x, const Tensor& w, bool batched) {
  if (w.dims() != 2 && w.dims() != 3)
    fail<ValueError>("w must be [N, K] or [L, N, K]; got shape ", w.sizes.str());
  if (x.dims() == 0) fail<ValueError>("x must be [..., K]; got a tensor with no dimensions");
  if (batched && (x.dims() != 3 || x.sizes[0] != w.sizes[0])) {
    fail<ValueError>("x must be [L, M, K] with L = ", w.sizes[0], " since w has shape ", w.sizes.str(),
                     "; got shape ", x.sizes.str());
  }
}

const Format& Format::plain() { return format; }

}  // namespace pytk
