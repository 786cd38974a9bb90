// The host's half of an operand's format. The rest of the binding knows formats only through this class.
#pragma once

#include <string_view>

#include "abi/small_m.h"
#include "binding/planner/workload.h"
#include "binding/runtime/device.h"

namespace pytk {

struct FormatFacts {
  Name name;  // as its kernels' traits and a call's `w_format` give it
  bool has_coded_scales;
  double bytes_per_value;  // with its scales; 0 where the tensor's type says
  // The kernels' decoding leaves values this many times too small. It takes the place of a scale of x.
  float decoding_factor;
  DType quantized_x_type = DType::other;   // where that is not the type of w's tensor
  int record_codes = 0, record_bytes = 0;  // as in PieceFacts, if it has a variant in pieces
};

// Making one adds it to those that `named` finds.
class Format : public FormatFacts {
 public:
  explicit Format(const FormatFacts& facts);
  static const Format& plain();
  static const Format& named(std::string_view name);

  // These are asked of w's format, which decides what it can be multiplied with.
  virtual const Format& format_of_x(const Tensor& x) const = 0;
  virtual void check_types(const GemmCall& call) const = 0;
  // Checks the ranks of x and w, and that they agree. Returns the shape of one matrix of w.
  virtual MatrixShape read_sizes(const GemmCall& call, bool batched) const = 0;

  // The rest is asked of each operand's own.
  virtual int read_variant(const Operand&, const OperandShape&) const { return 0; }
  // Its rows must start on multiples of this many bytes.
  virtual int row_alignment(const GemmCall&) const { return tma_alignment; }
  // Whether the GEMV can read 32 values of a row at a time.
  virtual bool has_wide_rows(const OperandLayout& operand, int) const { return operand.data.aligned(); }

  // Only for a format with coded scales.
  // Whether a tile's bytes lie together in this variant. Otherwise a stage takes a few from every row.
  virtual bool is_tiled(int /*variant*/) const { return false; }
  virtual Matrices place_scales(const GemmCall&, const Operand&, const OperandShape&, Copies&) const;
  // The GEMV reads them one at a time.
  static int scale_alignment(const GemmCall& call) { return call.options.x_is_vector ? 1 : tma_alignment; }
  virtual ScaleBytes scale_bytes(const OperandLayout&, int) const { return {}; }
  // Such an x is decoded into the workspace first, as contiguous matrices whose rows are padded with zeros to
  // a multiple of `decoded_step`. Its values are `decoding_factor` times too small.
  static constexpr DType decoded_type = DType::fp16;
  static constexpr int decoded_step = 128;
  virtual PlainVariant decoded_variant(const GemmLayout&, bool /*batch_invariant*/) const {
    return PlainVariant::k_major;
  }
  virtual void decode(const Device&, CUstream, const OperandLayout& /*from*/, const OperandLayout& /*to*/,
                      const Workload&) const {}
};

// For an x of one value in each element.
void check_plain_ranks(const Tensor& x, const Tensor& w, bool batched);

}  // namespace pytk
