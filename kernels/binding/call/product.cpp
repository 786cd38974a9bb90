#include "binding/call/product.h"

#include "binding/formats/format.h"

namespace pytk {

DType Product::x_type(DType tokens) const {
  const DType of_format = call.w.format->quantized_x_type;
  return quantizing == Quantizing::none ? tokens : of_format == DType::other ? call.w.data.type : of_format;
}

}  // namespace pytk
