#include "binding/python/module.h"
#include "binding/rowwise/quantize.h"
#include "binding/rowwise/transpose.h"
#include "binding/torch/torch_api.h"

namespace pytk {
namespace {

Tensor read(py::handle tensor, const char* name) {
  return tensor.is_none() ? Tensor{} : torch::read_tensor(tensor.ptr(), name);
}

// A matrix is a batch of one.
Tensor read_matrices(py::handle object, const char* name) {
  Tensor tensor = read(object, name);
  if (tensor.dims() == 2) {
    tensor.sizes = {1, tensor.sizes[0], tensor.sizes[1]};
    tensor.strides = {0, tensor.strides[0], tensor.strides[1]};
  }
  return tensor;
}

QuantizeTensors read(py::handle wide, py::handle narrow, py::handle scale, const std::string& granularity) {
  return {read_matrices(wide, "t"), read_matrices(narrow, "data"), read_matrices(scale, "scale"),
          granularity == "block" ? scale_group : 1};
}

// Runs `launch` on the device and the current stream of `tensor`.
template <class Launch, class... Arguments>
void run(Launch launch, const Tensor& tensor, const Arguments&... arguments) {
  launch(Device::at(tensor.place.index), torch::current_stream(tensor.place.index), arguments...);
}

}  // namespace

void bind_conversions(py::module_& module) {
  using py::handle;
  module.def("_quantize",
             [](handle wide, handle narrow, handle scale, const std::string& granularity, handle maxima) {
               const QuantizeTensors tensors = read(wide, narrow, scale, granularity);
               run(launch_quantize, tensors.wide, tensors, granularity, read(maxima, "maxima"));
             });
  module.def("_dequantize", [](handle wide, handle narrow, handle scale, const std::string& granularity) {
    const QuantizeTensors tensors = read(wide, narrow, scale, granularity);
    run(launch_dequantize, tensors.wide, tensors);
  });
  module.def("_quantize_two_level", [](const std::string& format, handle wide, handle codes, handle scale,
                                       handle global, handle maxima) {
    const QuantizeTensors tensors = read(wide, codes, scale, "");
    run(launch_quantize_two_level, tensors.wide, tensors, format, read(global, "global_scale"),
        read(maxima, "maxima"));
  });
  module.def("_dequantize_two_level",
             [](const std::string& format, handle wide, handle codes, handle scale, handle global) {
               const QuantizeTensors tensors = read(wide, codes, scale, "");
               run(launch_dequantize_two_level, tensors.wide, tensors, format, read(global, "global_scale"));
             });
  module.def("_transpose", [](handle from, handle to) {
    const Tensor source = read_matrices(from, "source");
    run(launch_transpose, source, source, read_matrices(to, "target"));
  });
}

}  // namespace pytk
