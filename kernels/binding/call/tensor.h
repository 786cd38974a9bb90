// What the binding knows of a tensor. Nothing here depends on Python or on torch's version.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "abi/common.h"

namespace pytk {

inline constexpr int max_dims = 16;

// Leaves room for a last tile in 32-bit coordinates.
inline constexpr int64_t max_extent = (int64_t{1} << 31) - 1024;

struct Dims {
  int count = 0;
  int64_t at[max_dims];

  Dims() {}
  Dims(std::initializer_list<int64_t> values) {
    for (int64_t value : values) push(value);
  }
  void push(int64_t value) { at[count++] = value; }
  int64_t operator[](int dim) const { return at[dim < 0 ? count + dim : dim]; }
  std::span<const int64_t> all() const { return {at, size_t(count)}; }
  bool operator==(const Dims& other) const;
  // Saturates, since the sizes of an empty tensor may multiply to anything.
  int64_t product(int begin, int end) const;
  std::string str() const;
};

struct Place {
  enum Kind { cpu, cuda, meta, other } kind;
  int index;
  bool operator==(const Place&) const = default;
  std::string str() const;
};

struct Tensor {
  const char* name = nullptr;  // in the public call; null where it was not given
  const char* keyword;         // in the binding's own, if it belongs to a GEMM
  char* data = nullptr;
  Place place;
  DType type;
  const char* other_type;  // torch's name, where `type` is `other`
  Dims sizes, strides;
  bool negated = false;  // torch's lazy negation: the values are minus what memory holds

  explicit operator bool() const { return name; }
  int dims() const { return sizes.count; }
  int64_t numel() const { return sizes.product(0, dims()); }
  std::string type_str() const;

  // Elements from the first to just past the last, of a tensor that is not empty.
  int64_t span() const;

  // The one stride that walks dimensions [begin, end) in order, if there is one; 0 if they hold one element.
  std::optional<int64_t> fold(int begin, int end) const {
    int64_t stride = 0, count = 1;
    for (int dim = end - 1; dim >= begin; --dim) {
      if (sizes.at[dim] == 1) continue;
      if (count == 1) stride = strides.at[dim];
      if (strides.at[dim] != stride * count) return std::nullopt;
      count *= sizes.at[dim];
    }
    return stride;
  }
};

const char* torch_name(DType type);

inline bool holds_codes(DType type) { return type == DType::uint8 || type == DType::e2m1x2; }
inline bool is_wide_float(DType type) {
  return type == DType::fp16 || type == DType::bf16 || type == DType::fp32;
}

}  // namespace pytk
