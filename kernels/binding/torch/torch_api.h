// Reads torch's objects through the DLPack C exchange API and a few attributes, so libtorch is never linked
// and one build serves every torch from 2.10. The caller holds the GIL.
#pragma once

#include <Python.h>

#include <memory>

#include "binding/call/tensor.h"
#include "binding/errors.h"
#include "binding/runtime/driver.h"

namespace pytk::torch {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// Takes a new reference, or throws the exception that a null one stands for.
inline Owned own(PyObject* object) {
  if (!object) throw PythonError{};
  return Owned(object);
}

bool is_tensor(PyObject* object);

// Whether a tensor's class leaves dispatch alone, as Parameter does and FakeTensor does not.
bool is_plain(PyObject* tensor);

// Inside vmap and its kin, tensors look plain but have no memory.
bool is_transforming();

// Whether a call must go through torch's dispatcher: to be traced, intercepted or recorded by autograd.
// Arguments that are null or not tensors are skipped.
bool needs_dispatcher(std::span<PyObject* const> arguments);

// Every call reads several, so it fills one in place. `tensor` must be new.
void read_tensor(PyObject* object, const char* name, Tensor& tensor);

inline Tensor read_tensor(PyObject* object, const char* name) {
  Tensor tensor;
  read_tensor(object, name, tensor);
  return tensor;
}

// DType::other for a torch.dtype that pytk has no use for.
DType read_dtype(PyObject* object, const char* name);
PyObject* dtype_object(DType type);

std::string repr(PyObject* object);

CUstream current_stream(int device);

// On the GPU that holds this tensor.
Owned new_empty(PyObject* on_device_of, const Dims& sizes, DType type);
Owned new_empty_strided(PyObject* on_device_of, const Dims& sizes, const Dims& strides, DType type);

// Tells autograd that a tensor was overwritten, so a backward pass that saved it raises.
void mark_written(PyObject* tensor);

}  // namespace pytk::torch
