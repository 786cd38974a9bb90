#include "binding/call/aliasing.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "binding/errors.h"

namespace pytk {
namespace {

// A tensor's memory as runs of contiguous bytes, repeated by each step in turn. Steps go from small to large.
struct Runs {
  struct Step {
    int64_t stride, count;
  };
  int64_t start, length;
  Step steps[max_dims];
  int step_count = 0;

  explicit Runs(const Tensor& tensor)
      : start(reinterpret_cast<int64_t>(tensor.data)), length(size_of(tensor.type)) {
    Step all[max_dims];
    int count = 0;
    for (int dim = 0; dim < tensor.dims(); ++dim) {
      if (tensor.sizes[dim] > 1 && tensor.strides[dim])
        all[count++] = {tensor.strides[dim] * length, tensor.sizes[dim]};
    }
    std::stable_sort(all, all + count, [](Step a, Step b) { return a.stride < b.stride; });
    for (const Step& step : std::span(all, count)) {
      if (step_count == 0 && step.stride == length) {
        length *= step.count;
      } else {
        steps[step_count++] = step;
      }
    }
  }

  std::vector<int64_t> sorted_starts() const {
    std::vector<int64_t> starts{start};
    for (const Step& step : std::span(steps, step_count)) {
      const size_t before = starts.size();
      for (size_t i = before; i < before * step.count; ++i)
        starts.push_back(starts[i - before] + step.stride);
    }
    std::ranges::sort(starts);
    return starts;
  }

  int64_t common_stride() const {
    int64_t common = 0;
    for (const Step& step : std::span(steps, step_count)) common = std::gcd(common, step.stride);
    return common;
  }
};

bool overlaps_itself(const Tensor& tensor) {
  // Nearly every view nests: each stride clears everything that the smaller ones reach.
  bool nests = true;
  for (int dim = 0; dim < tensor.dims(); ++dim) {
    if (tensor.sizes[dim] == 1) continue;
    if (tensor.strides[dim] == 0) return true;
    int64_t reach = 0;
    for (int inner = 0; inner < tensor.dims(); ++inner) {
      if (inner != dim && tensor.strides[inner] <= tensor.strides[dim]) {
        reach += (tensor.sizes[inner] - 1) * tensor.strides[inner];
      }
    }
    nests &= reach < tensor.strides[dim];
  }
  if (nests) return false;
  if (tensor.numel() > tensor.span()) return true;
  const Runs runs(tensor);
  const auto starts = runs.sorted_starts();
  return std::ranges::adjacent_find(starts, [&](int64_t a, int64_t b) { return b - a < runs.length; }) !=
         starts.end();
}

bool share_memory(const Tensor& out, const Tensor& input) {
  const auto end = [](const Tensor& tensor) { return tensor.data + tensor.span() * size_of(tensor.type); };
  if (end(out) <= input.data || end(input) <= out.data) return false;
  if (out.data == input.data) return true;

  const Runs a(out), b(input);
  // Column ranges of one buffer are told apart by their place within a row.
  if (const int64_t pitch = std::gcd(a.common_stride(), b.common_stride())) {
    const int64_t gap = ((b.start - a.start) % pitch + pitch) % pitch;
    if (gap >= a.length && gap + b.length <= pitch) return false;
  }
  const auto a_starts = a.sorted_starts(), b_starts = b.sorted_starts();
  return std::ranges::any_of(b_starts, [&](int64_t start) {
    const auto next = std::ranges::upper_bound(a_starts, start - a.length);
    return next != a_starts.end() && *next < start + b.length;
  });
}

}  // namespace

void check_own_memory(const Tensor& out) {
  if (out.numel() > 0 && overlaps_itself(out)) {
    fail<ValueError>(out.name, " overlaps itself (shape ", out.sizes.str(), ", strides ", out.strides.str(),
                     "); each element needs its own memory");
  }
}

void check_apart(const Tensor& out, const Tensor& input) {
  if (out.place.kind != Place::meta && out.numel() > 0 && input.numel() > 0 && share_memory(out, input))
    fail<ValueError>(out.name, " overlaps ", input.name, " in memory; it needs memory of its own");
}

void check_apart_or_same(const Tensor& out, const Tensor& addend) {
  bool is_same = addend.data == out.data && addend.type == out.type && addend.sizes == out.sizes;
  for (int dim = 0; is_same && dim < out.dims(); ++dim)
    is_same = out.sizes[dim] == 1 || addend.strides[dim] == out.strides[dim];
  if (!is_same) check_apart(out, addend);
}

}  // namespace pytk
