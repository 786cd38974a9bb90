// The module's side of fault 1. A return type is no part of a mangled name, so either declaration links.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#ifdef DECLARES_ONE_TENSOR
using Result = pybind11::object;
#else
using Result = std::vector<pybind11::object>;
#endif

extern Result fp8_gemm(pybind11::object a, pybind11::object b, pybind11::object c);

PYBIND11_MODULE(handmade, module) { module.def("fp8_gemm", fp8_gemm); }
