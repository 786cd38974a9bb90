// The parts of pytk._C.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace pytk {

namespace py = pybind11;

// Running a GEMM call.
void bind_gemm(py::module_& module);

// A checked call and the planner's view of it, for `explain`, the tests and the tools.
void bind_planner(py::module_& module);

// The quantisers and the transposition.
void bind_conversions(py::module_& module);

// JIT units: users' templates and plans.
void bind_units(py::module_& module);

}  // namespace pytk
