#include "binding/planner/tail_launch.h"

#include "binding/formats/format.h"

namespace pytk {
namespace {

// No second launch takes less, whatever its size.
constexpr double least_launch_us = 3;
// Timed pairs took about this much longer than the predictions for their two launches. Most short last waves
// gain 2% or less from a tail launch, and this rules those out.
constexpr double pair_penalty_us = 2.5, pair_penalty = 1.015;

void skip_rows(Factors& factors, int rows) { advance(factors.data, rows * factors.row_stride, factors.type); }

void keep_rows(OperandLayout& operand, int first, int count, int k) {
  operand.format->keep_rows(operand, first, count, k);
  skip_rows(operand.scale, first);
  skip_rows(operand.k_scales.factors, first >> operand.k_scales.row_shift);
}

GemmLayout share_of(GemmLayout layout, Origin origin, const Workload& share) {
  layout.m = share.m;
  keep_rows(layout.x, origin.row, share.m, share.k);
  keep_rows(layout.w, origin.col, share.n, share.k);
  skip_rows(layout.bias, origin.col);
  const auto move_corner = [&](auto& matrix, DType type) {
    advance(matrix.data, origin.row * matrix.row_stride + origin.col * matrix.col_stride, type);
  };
  move_corner(layout.out, share.out_type);
  move_corner(layout.addend.c, share.addend_type);
  return layout;
}

}  // namespace

double Launches::microseconds() const {
  return tail ? (first.microseconds + tail->microseconds) * pair_penalty + pair_penalty_us
              : first.microseconds;
}

Workload Launches::whole() const {
  Workload work = tail ? tail->work : first.work;
  work.m += tail_origin.row, work.n += tail_origin.col;
  return work;
}

void Launches::launch(const Device& device, CUstream stream, const GemmLayout& layout) const {
  if (!tail) return first.family->launch(device, stream, layout, first);
  first.family->launch(device, stream, share_of(layout, {}, first.work), first);
  tail->family->launch(device, stream, share_of(layout, tail_origin, tail->work), *tail);
}

std::optional<Launches> with_a_tail(const Config& config, Axis axis, const Machine& machine) {
  const auto first = config.family->whole_waves(config, axis, machine);
  if (!first) return std::nullopt;
  const auto extent = axis == Axis::m ? &Workload::m : &Workload::n;
  const int kept = first->work.*extent;
  Config tail{.work = config.work};
  tail.work.*extent -= kept;
  tail.microseconds = least_launch_us + first->microseconds * (tail.work.*extent) / kept;
  return Launches{*first, tail, axis == Axis::m ? Origin{.row = kept} : Origin{.col = kept}};
}

}  // namespace pytk
