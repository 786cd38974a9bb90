#include "binding/python/module.h"
#include "binding/rowwise/both_ways.h"
#include "binding/rowwise/quantize.h"
#include "binding/rowwise/transpose.h"
#include "binding/torch/torch_api.h"

namespace pytk {
namespace {

Tensor read_matrices(py::handle object, const char* name) { return as_batch(read_optional(object, name)); }

QuantizeTensors read(py::handle wide, py::handle narrow, py::handle scale, const std::string& granularity) {
  return {read_matrices(wide, "t"), read_matrices(narrow, "data"), read_matrices(scale, "scale"),
          granularity == "block" ? scale_group : 1};
}

// From its codes, scales and maxima, any of which may be None.
Lines read_lines(const std::array<py::handle, 3>& tensors) {
  const auto read = [&](int i) {
    return tensors[i].is_none() ? StridedMatrices{} : strided_matrices(read_matrices(tensors[i], "a result"));
  };
  return {read(0), read(1), read(2)};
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
               run(launch_quantize, tensors.wide, tensors, granularity, read_optional(maxima, "maxima"));
             });
  module.def("_quantize_static",
             [](handle wide, handle narrow, handle scale, const std::string& granularity) {
               const QuantizeTensors tensors = read(wide, narrow, scale, granularity);
               run(launch_quantize_static, tensors.wide, tensors);
             });
  module.def("_dequantize", [](handle wide, handle narrow, handle scale, const std::string& granularity) {
    const QuantizeTensors tensors = read(wide, narrow, scale, granularity);
    run(launch_dequantize, tensors.wide, tensors);
  });
  module.def("_quantize_two_level", [](const std::string& format, handle wide, handle codes, handle scale,
                                       handle global, handle maxima) {
    const QuantizeTensors tensors = read(wide, codes, scale, "");
    run(launch_quantize_two_level, tensors.wide, tensors, format, read_optional(global, "global_scale"),
        read_optional(maxima, "maxima"));
  });
  module.def("_dequantize_two_level", [](const std::string& format, handle wide, handle codes, handle scale,
                                         handle global) {
    const QuantizeTensors tensors = read(wide, codes, scale, "");
    run(launch_dequantize_two_level, tensors.wide, tensors, format, read_optional(global, "global_scale"));
  });
  module.def("_quantize_both_ways",
             [](handle wide, handle ends, const std::array<handle, 3>& by_rows,
                const std::array<handle, 3>& by_columns, int sharing, bool finds_maxima) {
               const BothWaysCall call{read_matrices(wide, "t"), read_optional(ends, "ends"),
                                       read_lines(by_rows),      read_lines(by_columns),
                                       Sharing(sharing),         finds_maxima};
               run(launch_both_ways, call.wide, call);
             });
  module.def("_transpose", [](handle from, handle to) {
    const Tensor source = read_matrices(from, "source");
    run(launch_transpose, source, source, read_matrices(to, "target"));
  });
}

}  // namespace pytk
