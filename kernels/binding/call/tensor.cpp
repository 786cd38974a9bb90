#include "binding/call/tensor.h"

#include <algorithm>
#include <limits>

#include "binding/errors.h"

namespace pytk {

bool Dims::operator==(const Dims& other) const { return std::ranges::equal(all(), other.all()); }

int64_t Dims::product(int begin, int end) const {
  int64_t total = 1;
  for (int dim = begin; dim < end; ++dim) {
    if (__builtin_mul_overflow(total, at[dim], &total)) total = std::numeric_limits<int64_t>::max();
  }
  return total;
}

std::string Dims::str() const {
  std::string joined;
  for (int64_t value : all()) joined += text(joined.empty() ? "" : ", ", value);
  return text("[", joined, "]");
}

std::string Place::str() const {
  return kind == cuda ? text("cuda:", index) : kind == cpu ? "cpu" : kind == meta ? "meta" : "another device";
}

const char* torch_name(DType type) {
  constexpr const char* names[] = {"float8_e4m3fn",    "float8_e5m2", "uint8",
                                   "float4_e2m1fn_x2", "int8",        "float16",
                                   "bfloat16",         "float32",     "int32"};
  return names[int(type)];
}

std::string Tensor::type_str() const {
  return type == DType::other ? other_type : text("torch.", torch_name(type));
}

int64_t Tensor::span() const {
  int64_t last = 0;
  for (int dim = 0; dim < dims(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return last + 1;
}

}  // namespace pytk
