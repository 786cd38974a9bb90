// The parts of pytk._C.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace pytk {

namespace py = pybind11;

// The quantisers and the transposition.
void bind_conversions(py::module_& module);

// Units that were compiled after pytk: users' templates and plans.
void bind_units(py::module_& module);

}  // namespace pytk
