// pytk._C. Only `fp8_gemm` is public; the names with an underscore serve pytk's own Python.
#include "binding/python/module.h"

#include <algorithm>

#include "binding/runtime/builtin.h"
#include "binding/torch/torch_api.h"

namespace pytk {
namespace {

void translate(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const TypeError& wrong_type) {
    PyErr_SetString(PyExc_TypeError, wrong_type.what());
  } catch (const PythonError&) {
  }
}

void bind_questions(py::module_& module) {
  module.def("_is_on_hopper", [](py::handle tensor, const char* name) {
    return hopper_of(torch::read_tensor(tensor.ptr(), name)) != nullptr;
  });
  module.def("_needs_dispatcher", [](const py::tuple& tensors) {
    return torch::needs_dispatcher({PySequence_Fast_ITEMS(tensors.ptr()), tensors.size()});
  });
  module.def("_are_plain_tensors", [](const std::vector<py::handle>& tensors) {
    return !torch::is_transforming() &&
           std::ranges::all_of(tensors, [](py::handle t) { return torch::is_plain(t.ptr()); });
  });
}

}  // namespace
}  // namespace pytk

PYBIND11_MODULE(_C, module) {
  using namespace pytk;
  py::register_local_exception_translator(translate);
  bind_planner(module);
  bind_gemm(module);
  bind_questions(module);
  bind_conversions(module);
  bind_linear(module);
  bind_moe(module);
  bind_units(module);
  module.def("_set_builtin_unit", set_builtin_unit);
  module.def("_kernel_names", [] {
    std::vector<std::string> names;
    for (const Kernel& kernel : builtin_kernels()) names.push_back(kernel.info.name);
    return names;
  });
  module.def("_driver_advice", driver_advice);
  module.attr("_cuda_version") = CUDA_VERSION;
}
