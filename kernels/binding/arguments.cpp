#include "arguments.h"

#include <cmath>
#include <cstring>

namespace pytk {

bool is_number(PyObject* object, const char* kind) {
  if (PyBool_Check(object)) return false;
  if (PyLong_Check(object)) return true;
  if (PyFloat_Check(object)) return std::strcmp(kind, "Real") == 0;
  const auto numbers = torch::own(PyImport_ImportModule("numbers"));
  return PyObject_IsInstance(object, torch::own(PyObject_GetAttrString(numbers.get(), kind)).get()) == 1;
}

Scale read_scale(PyObject* object, const char* name) {
  if (object == Py_None) return {};
  if (torch::is_tensor(object)) return {.tensor = torch::read_tensor(object, name), .given = true};
  if (!is_number(object, "Real")) {
    fail<TypeError>(name, " must be a number or a torch.Tensor; got ", Py_TYPE(object)->tp_name);
  }
  const double exact = PyFloat_AsDouble(object);
  const bool overflowed = PyErr_Occurred();
  PyErr_Clear();
  const float value = float(exact);
  if (overflowed || (std::isfinite(exact) && !std::isfinite(value)) || (exact != 0 && value == 0)) {
    fail<ValueError>(name, " is ", torch::repr(object), ", which is outside float32's range");
  }
  return {.value = value, .given = true};
}

bool read_flag(PyObject* object, const char* name) {
  if (PyBool_Check(object)) return object == Py_True;
  const bool is_numpy_bool = std::strncmp(Py_TYPE(object)->tp_name, "numpy.bool", 10) == 0;
  if (!is_numpy_bool) fail<TypeError>(name, " must be True or False; got ", torch::repr(object));
  return PyObject_IsTrue(object) == 1;
}

namespace {

Tensor optional_tensor(PyObject* object, const char* name) {
  return object == Py_None ? Tensor{} : torch::read_tensor(object, name);
}

int read_max_sms(PyObject* object) {
  if (object == Py_None) return 0;
  if (!is_number(object, "Integral"))
    fail<TypeError>("max_sms must be an int or None; got ", torch::repr(object));
  const Py_ssize_t count = PyNumber_AsSsize_t(object, nullptr);
  if (PyErr_Occurred()) throw PythonError{};
  if (count < 1) fail<ValueError>("max_sms must be at least 1; got ", torch::repr(object));
  return int(std::min<Py_ssize_t>(count, INT_MAX));
}

std::optional<DType> read_out_dtype(PyObject* object) {
  if (object == Py_None) return std::nullopt;
  const DType type = torch::read_dtype(object, "out_dtype");
  if (type == DType::other) {
    fail<TypeError>("out_dtype must be FP8, torch.bfloat16, torch.float16 or torch.float32; got ",
                    torch::repr(object));
  }
  return type;
}

std::optional<PrepackedShape> read_packed_shape(PyObject* object) {
  if (object == Py_None) return std::nullopt;
  long long n, k;
  if (!PyArg_ParseTuple(torch::own(PySequence_Tuple(object)).get(), "LL", &n, &k)) throw PythonError{};
  return PrepackedShape{n, k};
}

}  // namespace

GemmArguments GemmArguments::of(PyObject* tuple) {
  GemmArguments arguments;
  constexpr int count = sizeof arguments / sizeof(PyObject*);
  if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != count)
    fail<TypeError>("a call is a tuple of ", count);
  std::memcpy(&arguments, PySequence_Fast_ITEMS(tuple), sizeof arguments);
  return arguments;
}

bool GemmArguments::needs_dispatcher() const {
  PyObject* const tensors[] = {x, w, out, x_scale, w_scale, bias, out_scale, offsets, x_blocks, w_blocks};
  return torch::needs_dispatcher(tensors);
}

GemmCall GemmArguments::read() const {
  const auto called = Function(PyLong_AsLong(function));
  const ArgumentNames& names = names_of(called);
  return {.function = called,
          .x = torch::read_tensor(x, names.x),
          .w = torch::read_tensor(w, names.w),
          .out = optional_tensor(out, "out"),
          .bias = optional_tensor(bias, "bias"),
          .offsets = optional_tensor(offsets, "offsets"),
          .x_scale = read_scale(x_scale, names.x_scale),
          .w_scale = read_scale(w_scale, names.w_scale),
          .out_scale = read_scale(out_scale, "out_scale"),
          .out_dtype = read_out_dtype(out_dtype),
          .fast_accum = read_flag(fast_accum, "fast_accum"),
          .batch_invariant = read_flag(batch_invariant, "batch_invariant"),
          .max_sms = read_max_sms(max_sms),
          .x_blocks = optional_tensor(x_blocks, names.x_blocks),
          .w_blocks = optional_tensor(w_blocks, names.w_blocks),
          .prepacked = read_packed_shape(packed_shape)};
}

}  // namespace pytk
