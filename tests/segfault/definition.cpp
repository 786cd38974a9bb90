// The kernel's side of fault 1: it returns a vector of tensors. pybind11's handle stands in for
// torch::Tensor; both are one reference-counted pointer, and torch's own header takes minutes to compile.
#include <pybind11/pybind11.h>

#include <vector>

std::vector<pybind11::object> fp8_gemm(pybind11::object, pybind11::object, pybind11::object c) { return {c}; }
