#include "binding/torch/torch_api.h"

#include <dlpack.h>

#include <algorithm>
#include <set>

namespace pytk::torch {
namespace {

// These references are never released: they last as long as torch itself.
PyObject* attribute(PyObject* object, const char* name) {
  return own(PyObject_GetAttrString(object, name)).release();
}
PyObject* module(const char* name) { return own(PyImport_ImportModule(name)).release(); }
PyObject* interned(const char* name) { return own(PyUnicode_InternFromString(name)).release(); }

struct Api {
  PyObject* torch = module("torch");
  PyObject* core = attribute(torch, "_C");
  PyObject* forward_ad = attribute(module("torch.autograd.forward_ad"), "__dict__");
  PyObject* tensor_type = attribute(torch, "Tensor");
  PyObject* dtype_type = attribute(torch, "dtype");
  PyObject* plain_dispatch = attribute(tensor_type, "__torch_dispatch__");
  PyObject* is_grad_enabled = attribute(core, "is_grad_enabled");
  PyObject* dispatch_modes = attribute(core, "_len_torch_dispatch_stack");
  PyObject* is_jit_tracing = attribute(core, "_is_tracing");
  PyObject* has_transforms = attribute(core, "_are_functorch_transforms_active");
  PyObject* increment_version = attribute(core, "_increment_version");
  PyObject* requires_grad = interned("requires_grad");
  PyObject* torch_dispatch = interned("__torch_dispatch__");
  PyObject* dual_level = interned("_current_level");
  PyObject* is_neg = attribute(tensor_type, "is_neg");
  PyObject* untyped_storage = interned("untyped_storage");
  PyObject* storage_offset = interned("storage_offset");
  PyObject* nbytes = interned("nbytes");
  PyObject* get_device = attribute(tensor_type, "get_device");
  PyObject* current_device = interned("_cuda_getDevice");  // a torch without CUDA has none
  PyObject* empty_on_current_device =
      attribute(attribute(attribute(core, "_dynamo"), "guards"), "_empty_strided_cuda");
  PyObject* new_empty_strided = interned("new_empty_strided");
  PyObject* dtype_keyword = own(Py_BuildValue("(s)", "dtype")).release();
  PyObject* dtypes[int(DType::other)];
  const DLPackExchangeAPI* exchange;

  Api() {
    for (int type = 0; type < int(DType::other); ++type)
      dtypes[type] = attribute(torch, torch_name(DType(type)));
    if (!PyObject_HasAttrString(tensor_type, "__dlpack_c_exchange_api__")) {
      fail<RuntimeError>("pytk needs torch 2.10 or later; this is ", repr(attribute(torch, "__version__")));
    }
    exchange = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(attribute(tensor_type, "__dlpack_c_exchange_api__"), "dlpack_exchange_api"));
    if (!exchange) throw PythonError{};
    if (exchange->header.version.major != DLPACK_MAJOR_VERSION) {
      fail<RuntimeError>("this torch speaks DLPack ", exchange->header.version.major, " and pytk speaks ",
                         DLPACK_MAJOR_VERSION, "; upgrade pytk");
    }
  }
};

// Not a guarded static: building it runs Python, which may hand the GIL to a thread that would then wait on
// the guard.
const Api* api_instance = nullptr;
[[gnu::noinline]] const Api& make_api() { return *(api_instance = new Api); }
const Api& api() { return api_instance ? *api_instance : make_api(); }

bool truth(PyObject* new_reference) {
  const Owned value = own(new_reference);
  return value.get() != Py_False && PyObject_IsTrue(value.get()) == 1;
}
int64_t integer(PyObject* new_reference) {
  const int64_t value = PyLong_AsLongLong(own(new_reference).get());
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

DType from_dlpack(DLDataType type) {
  if (type.code == kDLFloat4_e2m1fn && type.lanes == 2) return DType::e2m1x2;
  if (type.lanes != 1) return DType::other;
  switch (type.code * 256 + type.bits) {
    case kDLFloat8_e4m3fn * 256 + 8:
      return DType::e4m3;
    case kDLFloat8_e5m2 * 256 + 8:
      return DType::e5m2;
    case kDLUInt * 256 + 8:
      return DType::uint8;
    case kDLInt * 256 + 8:
      return DType::int8;
    case kDLFloat * 256 + 16:
      return DType::fp16;
    case kDLBfloat * 256 + 16:
      return DType::bf16;
    case kDLFloat * 256 + 32:
      return DType::fp32;
    case kDLInt * 256 + 32:
      return DType::int32;
    default:
      return DType::other;
  }
}

void check_dims(const char* name, int64_t dims) {
  if (dims > max_dims)
    fail<ValueError>(name, " has ", dims, " dimensions; at most ", max_dims, " are supported");
}

Dims read_dims(PyObject* new_tuple, const char* name) {
  const Owned tuple = own(new_tuple);
  check_dims(name, PyTuple_Size(tuple.get()));
  Dims dims;
  for (int i = 0; i < PyTuple_Size(tuple.get()); ++i) dims.push(integer(PySequence_GetItem(tuple.get(), i)));
  return dims;
}

Owned as_tuple(const Dims& dims) {
  Owned tuple = own(PyTuple_New(dims.count));
  for (int dim = 0; dim < dims.count; ++dim)
    PyTuple_SET_ITEM(tuple.get(), dim, own(PyLong_FromLongLong(dims[dim])).release());
  return tuple;
}

// DLPack refused the tensor. A meta tensor is still good for checking and planning; anything else is an
// error.
void read_meta(PyObject* object, Tensor& tensor) {
  PyErr_Clear();
  const auto describe = [&](const char* property) {
    return repr(own(PyObject_GetAttrString(object, property)).get());
  };
  if (!truth(PyObject_GetAttrString(object, "is_meta")) || describe("layout") != "torch.strided") {
    fail<TypeError>(tensor.name, " must be a dense tensor with memory of its own; got one with layout ",
                    describe("layout"), " and dtype ", describe("dtype"));
  }
  tensor.place = {Place::meta, 0};
  tensor.type = read_dtype(own(PyObject_GetAttrString(object, "dtype")).get(), tensor.name);
  tensor.sizes = read_dims(PyObject_GetAttrString(object, "shape"), tensor.name);
  tensor.strides = read_dims(PyObject_CallMethod(object, "stride", nullptr), tensor.name);
  if (tensor.type != DType::other) {
    tensor.data += integer(PyObject_CallMethodNoArgs(object, api().storage_offset)) * size_of(tensor.type);
  }
}

// Sharded training frees a parameter's storage and keeps its shape. Such a tensor's address is its offset
// from null, far below any that CUDA hands out, so other GPU tensors are spared these calls.
void check_storage(PyObject* object, const Tensor& tensor) {
  if (tensor.place.kind == Place::cuda && reinterpret_cast<uintptr_t>(tensor.data) >> 40) return;
  if (tensor.type == DType::other || tensor.numel() == 0) return;
  const Owned storage = own(PyObject_CallMethodNoArgs(object, api().untyped_storage));
  const int64_t held = integer(PyObject_CallMethodNoArgs(storage.get(), api().nbytes));
  const int64_t offset = integer(PyObject_CallMethodNoArgs(object, api().storage_offset));
  const int64_t needed = (offset + tensor.span()) * size_of(tensor.type);
  if (!tensor.data || held < needed) {
    fail<ValueError>(tensor.name, " has no memory behind it: its storage holds ", tensor.data ? held : 0,
                     " bytes and its shape needs ", needed);
  }
}

}  // namespace

bool is_tensor(PyObject* object) {
  return object && object != Py_None &&
         PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(api().tensor_type));
}

bool is_plain(PyObject* tensor) {
  PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  return type == api().tensor_type ||
         own(PyObject_GetAttr(type, api().torch_dispatch)).get() == api().plain_dispatch;
}

bool is_transforming() { return truth(PyObject_CallNoArgs(api().has_transforms)); }

bool needs_dispatcher(std::span<PyObject* const> arguments) {
  const Api& torch = api();
  if (truth(PyObject_CallNoArgs(torch.dispatch_modes)) || truth(PyObject_CallNoArgs(torch.is_jit_tracing)) ||
      is_transforming() || integer(PyObject_GetItem(torch.forward_ad, torch.dual_level)) >= 0) {
    return true;
  }
  const bool records = truth(PyObject_CallNoArgs(torch.is_grad_enabled));
  for (PyObject* argument : arguments) {
    if (!argument || argument == Py_None || PyBool_Check(argument) || !is_tensor(argument)) continue;
    if (!is_plain(argument)) return true;
    if (records && truth(PyObject_GetAttr(argument, torch.requires_grad))) return true;
  }
  return false;
}

void read_tensor(PyObject* object, const char* name, Tensor& tensor) {
  if (!is_tensor(object)) fail<TypeError>(name, " must be a torch.Tensor; got ", Py_TYPE(object)->tp_name);
  tensor.name = name;
  DLTensor view;
  if (api().exchange->dltensor_from_py_object_no_sync(object, &view) != 0) {
    read_meta(object, tensor);
  } else {
    check_dims(name, view.ndim);
    tensor.data = static_cast<char*>(view.data) + view.byte_offset;
    tensor.type = from_dlpack(view.dtype);
    switch (view.device.device_type) {
      case kDLCUDA:
        tensor.place = {Place::cuda, view.device.device_id};
        break;
      case kDLCPU:
      case kDLCUDAHost:
        tensor.place = {Place::cpu, 0};
        break;
      default:
        tensor.place = {Place::other, view.device.device_id};
    }
    for (int dim = 0; dim < view.ndim; ++dim) {
      tensor.sizes.push(view.shape[dim]);
      tensor.strides.push(view.strides[dim]);
    }
    check_storage(object, tensor);
    // torch cannot negate FP8 at all, which spares the commonest call two questions.
    tensor.negated = !is_fp8(tensor.type) && truth(PyObject_CallOneArg(api().is_neg, object));
  }
  if (tensor.type == DType::other) {
    static std::set<std::string> type_names;
    tensor.other_type =
        type_names.insert(repr(own(PyObject_GetAttrString(object, "dtype")).get())).first->c_str();
  }
}

DType read_dtype(PyObject* object, const char* name) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != api().dtype_type) {
    fail<TypeError>(name, " must be a torch.dtype; got ", repr(object));
  }
  int type = 0;
  while (type < int(DType::other) && api().dtypes[type] != object) ++type;
  return DType(type);
}

PyObject* dtype_object(DType type) { return api().dtypes[int(type)]; }

std::string repr(PyObject* object) {
  const Owned shown = own(PyObject_Repr(object));
  const char* utf8 = PyUnicode_AsUTF8(shown.get());
  if (!utf8) throw PythonError{};
  return utf8;
}

CUstream current_stream(int device) {
  void* stream;
  if (api().exchange->current_work_stream(kDLCUDA, device, &stream) != 0) throw PythonError{};
  return static_cast<CUstream>(stream);
}

Owned new_empty(PyObject* on_device_of, const Dims& sizes, DType type) {
  Dims strides = sizes;
  for (int64_t dim = sizes.count - 1, stride = 1; dim >= 0; --dim)
    strides.at[dim] = stride, stride *= std::max<int64_t>(sizes[dim], 1);
  return new_empty_strided(on_device_of, sizes, strides, type);
}

Owned new_empty_strided(PyObject* on_device_of, const Dims& sizes, const Dims& strides, DType type) {
  const Owned shape = as_tuple(sizes), steps = as_tuple(strides);
  PyObject* arguments[] = {on_device_of, shape.get(), steps.get(), dtype_object(type)};
  // Compiled graphs allocate this way. It skips torch's dispatcher, which would take a microsecond.
  const bool is_usual = reinterpret_cast<PyObject*>(Py_TYPE(on_device_of)) == api().tensor_type &&
                        integer(PyObject_CallOneArg(api().get_device, on_device_of)) ==
                            integer(PyObject_CallMethodNoArgs(api().core, api().current_device));
  if (is_usual) return own(PyObject_Vectorcall(api().empty_on_current_device, arguments + 1, 3, nullptr));
  return own(PyObject_VectorcallMethod(api().new_empty_strided, arguments, 3, api().dtype_keyword));
}

void mark_written(PyObject* tensor) {
  own(PyObject_CallOneArg(api().increment_version, own(PyTuple_Pack(1, tensor)).get()));
}

}  // namespace pytk::torch
