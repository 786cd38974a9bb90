// The parts of pytk._C.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "binding/torch/torch_api.h"

namespace pytk {

namespace py = pybind11;

inline py::object stolen(torch::Owned object) { return py::reinterpret_steal<py::object>(object.release()); }

inline Tensor read_optional(py::handle tensor, const char* name) {
  return tensor.is_none() ? Tensor{} : torch::read_tensor(tensor.ptr(), name);
}

// Running a GEMM call.
void bind_gemm(py::module_& module);

// A checked call and the planner's view of it, for `explain`, the tests and the tools.
void bind_planner(py::module_& module);

// The quantisers and the transposition.
void bind_conversions(py::module_& module);

// Linear layers, and the norms before them.
void bind_linear(py::module_& module);

// The mixture-of-experts layer and its router.
void bind_moe(py::module_& module);

// JIT units: users' templates and plans.
void bind_units(py::module_& module);

}  // namespace pytk
