#include "binding/python/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "binding/formats/format.h"
#include "binding/python/module.h"
#include "binding/runtime/jit_unit.h"

namespace pytk {

bool is_number(PyObject* object, const char* kind) {
  if (PyBool_Check(object)) return false;
  if (PyLong_Check(object)) return true;
  if (PyFloat_Check(object)) return std::strcmp(kind, "Real") == 0;
  const auto numbers = torch::own(PyImport_ImportModule("numbers"));
  return PyObject_IsInstance(object, torch::own(PyObject_GetAttrString(numbers.get(), kind)).get()) == 1;
}

void read_scale(PyObject* object, const char* name, Scale& scale) {
  if (object == Py_None) return;
  scale.given = true;
  if (torch::is_tensor(object)) return torch::read_tensor(object, name, scale.tensor);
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
  scale.value = value;
}

bool read_flag(PyObject* object, const char* name) {
  if (PyBool_Check(object)) return object == Py_True;
  const bool is_numpy_bool = std::strncmp(Py_TYPE(object)->tp_name, "numpy.bool", 10) == 0;
  if (!is_numpy_bool) fail<TypeError>(name, " must be True or False; got ", torch::repr(object));
  return PyObject_IsTrue(object) == 1;
}

namespace {

using Keyword = GemmArguments::Keyword;

// Python interns the keywords that are written in its source, so nearly every one is found by its address.
const std::array<PyObject*, GemmArguments::count>& interned_keywords() {
  static const auto all = [] {
    std::array<PyObject*, GemmArguments::count> names;
    for (int i = 0; i < GemmArguments::count; ++i)
      names[i] = torch::own(PyUnicode_InternFromString(GemmArguments::entries[i].name)).release();
    return names;
  }();
  return all;
}

int place_of(PyObject* name) {
  const auto& names = interned_keywords();
  auto found = std::ranges::find(names, name);
  if (found == names.end())
    found = std::ranges::find_if(names,
                                 [&](PyObject* known) { return py::handle(known).equal(py::handle(name)); });
  if (found == names.end()) fail<TypeError>("a GEMM call has no argument ", torch::repr(name));
  return int(found - names.begin());
}

struct OperandNames {
  const char *data, *scale;
};

// They last as long as the process, as a Tensor's name must.
OperandNames names_from(std::string_view name) {
  static std::map<std::string, std::string, std::less<>> known;
  auto found = known.find(name);
  if (found == known.end()) found = known.emplace(name, text(name, "_scale")).first;
  return {found->first.c_str(), found->second.c_str()};
}

// Reads each kind of argument. One that is absent or None has its default.
class Reader {
 public:
  explicit Reader(const GemmArguments& arguments) : arguments_(arguments) {}

  PyObject* given(Keyword keyword) const {
    PyObject* object = arguments_[keyword];
    return object == Py_None ? nullptr : object;
  }

  void required(Keyword keyword, const char* name, Tensor& to) const {
    torch::read_tensor(arguments_[keyword] ? arguments_[keyword] : Py_None, name, to);
    to.keyword = name_of(keyword);
  }

  void tensor(Keyword keyword, Tensor& to) const {
    if (given(keyword)) required(keyword, name_of(keyword), to);
  }

  void scale(Keyword keyword, Scale& to, const char* name = nullptr) const {
    if (!given(keyword)) return;
    read_scale(arguments_[keyword], name ? name : name_of(keyword), to);
    to.tensor.keyword = name_of(keyword);
  }

  bool flag(Keyword keyword) const {
    return arguments_[keyword] && read_flag(arguments_[keyword], name_of(keyword));
  }

  std::string_view string(Keyword keyword) const {
    Py_ssize_t size;
    const char* utf8 = PyUnicode_AsUTF8AndSize(arguments_[keyword], &size);
    if (!utf8) throw PythonError{};
    return {utf8, size_t(size)};
  }

  void data(Keyword keyword, Keyword scales, Keyword renamed, Operand& to) const {
    const auto names =
        given(renamed) ? names_from(string(renamed)) : OperandNames{name_of(keyword), name_of(scales)};
    required(keyword, names.data, to.data);
    to.scale_name = names.scale;
  }

  // The operand's format says what they are.
  void scales(Keyword keyword, Operand& to) const {
    if (!to.format->has_coded_scales) return scale(keyword, to.scale, to.scale_name);
    if (given(keyword)) required(keyword, to.scale_name, to.coded_scales);
  }

  int max_sms() const {
    PyObject* object = given(Keyword::max_sms);
    if (!object) return 0;
    if (!is_number(object, "Integral"))
      fail<TypeError>("max_sms must be an int or None; got ", torch::repr(object));
    const Py_ssize_t count = PyNumber_AsSsize_t(object, nullptr);
    if (PyErr_Occurred()) throw PythonError{};
    if (count < 1) fail<ValueError>("max_sms must be at least 1; got ", torch::repr(object));
    return int(std::min<Py_ssize_t>(count, INT_MAX));
  }

  std::optional<DType> out_dtype() const {
    PyObject* object = given(Keyword::out_dtype);
    if (!object) return std::nullopt;
    const DType type = torch::read_dtype(object, "out_dtype");
    if (type == DType::other) {
      fail<TypeError>("out_dtype must be FP8, torch.bfloat16, torch.float16 or torch.float32; got ",
                      torch::repr(object));
    }
    return type;
  }

  std::optional<MatrixShape> w_shape() const {
    if (!given(Keyword::w_shape)) return std::nullopt;
    const auto [n, k] = py::handle(given(Keyword::w_shape)).cast<std::pair<int64_t, int64_t>>();
    return MatrixShape{n, k};
  }

  std::optional<ClusterShape> cluster() const {
    if (!given(Keyword::cluster)) return std::nullopt;
    const auto [m, n, k] = py::handle(given(Keyword::cluster)).cast<std::array<int, 3>>();
    if (std::min({m, n, k}) < 1 || double(m) * n * k > max_cluster_size)
      fail<ValueError>("cluster must have from 1 to ", max_cluster_size, " blocks");
    return ClusterShape{m, n, k};
  }

  const JitUnit* unit() const {
    return given(Keyword::unit) ? py::handle(given(Keyword::unit)).cast<const JitUnit*>() : nullptr;
  }

 private:
  static const char* name_of(Keyword keyword) { return GemmArguments::entries[keyword].name; }

  const GemmArguments& arguments_;
};

}  // namespace

// A call site passes the same tuple of names each time, so their places are found only when it changes.
GemmArguments::GemmArguments(PyObject* const* values, PyObject* names) {
  static PyObject* known_names = nullptr;
  static std::array<uint8_t, count> places;
  const int given = int(PyTuple_GET_SIZE(names));
  if (names != known_names) {
    std::array<uint8_t, count> found;
    for (int i = 0; i < given; ++i) found.at(i) = place_of(PyTuple_GET_ITEM(names, i));
    places = found;
    Py_XSETREF(known_names, Py_NewRef(names));
  }
  for (int i = 0; i < given; ++i) values_[places[i]] = values[i];
}

GemmArguments::GemmArguments(PyObject* dict) {
  PyObject *name, *value;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, &value);) values_[place_of(name)] = value;
}

bool GemmArguments::needs_dispatcher() const { return torch::needs_dispatcher(values_); }

void GemmArguments::read(GemmCall& call) const {
  const Reader read(*this);
  read.data(x, x_scale, x_name, call.x);
  read.data(w, w_scale, w_name, call.w);
  call.w.format = read.given(w_format) ? &Format::named(read.string(w_format)) : &Format::plain();
  call.x.format = &call.w.format->format_of_x(call.x.data);
  call.w.prepacked = read.w_shape();
  read.scales(x_scale, call.x);
  read.scales(w_scale, call.w);
  read.tensor(out, call.out);
  read.tensor(offsets, call.grouping.offsets);
  read.tensor(k_ends, call.grouping.k_ends);

  Epilogue& epilogue = call.epilogue;
  read.scale(global_scale, epilogue.global_scale);
  read.tensor(bias, epilogue.bias);
  read.scale(out_scale, epilogue.out_scale);
  epilogue.out_dtype = read.out_dtype();
  read.tensor(addend, epilogue.addend);
  read.scale(alpha, epilogue.alpha);
  read.scale(beta, epilogue.beta);
  epilogue.gated = read.flag(gated);
  epilogue.accumulates = read.flag(accumulate);

  call.options = {.fast_accum = read.flag(fast_accum),
                  .batch_invariant = read.flag(batch_invariant),
                  .max_sms = read.max_sms(),
                  .only_fp8 = read.flag(only_fp8),
                  .x_is_vector = read.flag(x_is_vector),
                  .unit = read.unit(),
                  .cluster = read.cluster()};
}

torch::Owned GemmArguments::as_dict() const {
  torch::Owned dict = torch::own(PyDict_New());
  for (int i = 0; i < count; ++i) {
    if (values_[i] && PyDict_SetItem(dict.get(), interned_keywords()[i], values_[i]) != 0)
      throw PythonError{};
  }
  return dict;
}

}  // namespace pytk
