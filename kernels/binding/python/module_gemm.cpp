#include <utility>

#include "binding/planner/launch.h"
#include "binding/python/checked_gemm.h"
#include "binding/python/module.h"

namespace pytk {
namespace {

using Keyword = GemmArguments::Keyword;

// Returns out, or None where the call is not one that the kernels can take as it stands.
py::object launch(const GemmArguments& arguments, const Config* forced) {
  const CheckedGemm checked(arguments);
  if (!checked.hopper || !checked.has_work()) return py::none();
  GemmLayout layout = lay_out(checked.call, checked.problem);
  if (!layout.copies.empty()) return py::none();
  const Workload work = Workload::of(checked.call, checked.problem, layout);
  if (forced && forced->work != work) fail<ValueError>("this config was chosen for another call");

  py::object out;
  if (checked.call.out) {
    out = py::reinterpret_borrow<py::object>(arguments[Keyword::out]);
    torch::mark_written(out.ptr());
  } else {
    out =
        stolen(torch::new_empty(arguments[Keyword::x], checked.problem.out_sizes, checked.problem.out_type));
    layout.out.data = torch::read_tensor(out.ptr(), "out").data;
  }
  const Device& device = *checked.hopper;
  const CUstream stream = torch::current_stream(device.ordinal);
  const DeviceGuard guard(device);
  const Config config = forced ? *forced : choose(work, Machine::of(device), checked.kernels());
  // torch's allocator gives it again only to later work on this stream, or keeps it for the graph in capture.
  torch::Owned workspace;
  if (const int64_t bytes = workspace_bytes(config)) {
    workspace = torch::new_empty(arguments[Keyword::x], {bytes}, DType::uint8);
    layout.workspace = torch::read_tensor(workspace.get(), "the workspace").data;
  }
  launch_gemm(device, stream, layout, config);
  return out;
}

// Set once by pytk._ops, and never released.
py::handle general_path;

// While it is set, this thread's next call returns its keywords and does nothing else.
thread_local bool only_describes = false;

py::object gemm(const GemmArguments& arguments) {
  if (std::exchange(only_describes, false)) return stolen(arguments.as_dict());
  const bool dispatch = arguments.needs_dispatcher();
  py::object out = dispatch ? py::none() : launch(arguments, nullptr);
  return out.is_none() ? general_path(stolen(arguments.as_dict()), dispatch) : out;
}

// Every eager call comes this way, so it skips pybind11's search for an overload.
PyObject* gemm_entry(PyObject*, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  try {
    if (positional || !names) fail<TypeError>("_gemm takes only keyword arguments");
    return gemm(GemmArguments(values, names)).release().ptr();
  } catch (...) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

py::object fp8_gemm(py::handle a, py::handle b, py::handle c) {
  if (!torch::is_tensor(c.ptr()))
    fail<TypeError>("out must be a torch.Tensor; got ", Py_TYPE(c.ptr())->tp_name);
  GemmArguments arguments;
  arguments[Keyword::x] = a.ptr(), arguments[Keyword::w] = b.ptr(), arguments[Keyword::out] = c.ptr();
  arguments[Keyword::only_fp8] = Py_True;
  return gemm(arguments);
}

py::object keywords_of(const py::function& make_call) {
  struct Describing {
    Describing() { only_describes = true; }
    ~Describing() { only_describes = false; }
  } describing;
  return make_call();
}

}  // namespace

void bind_gemm(py::module_& module) {
  module.def("fp8_gemm", fp8_gemm, py::arg("A"), py::arg("B"), py::arg("C"),
             "C = A @ B.T for FP8 tensors A and B, with every check of pytk.fp8_gemm. Returns C.");
  static PyMethodDef entries[] = {
      {"_gemm", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(gemm_entry)),
       METH_FASTCALL | METH_KEYWORDS},
      {}};
  if (PyModule_AddFunctions(module.ptr(), entries) != 0) throw py::error_already_set();
  module.def(
      "_launch_gemm",
      [](const py::dict& call, const Config* forced) { return launch(GemmArguments(call.ptr()), forced); },
      py::arg("call"), py::arg("forced") = nullptr);
  module.def("_keywords_of", keywords_of);
  module.def("_set_general_path", [](py::object path) { general_path = path.release(); });
  module.def("_default_out_dtype", [](py::handle input, bool adjusted) {
    return py::handle(
        torch::dtype_object(default_out_type(torch::read_dtype(input.ptr(), "x's dtype"), adjusted)));
  });
  py::dict op_types;
  for (const auto& [name, op_type] : GemmArguments::entries) {
    if (*op_type) op_types[name] = op_type;
  }
  module.attr("_op_types") = op_types;
  module.attr("_gate_run") = gate_run;
  module.attr("_scale_group") = scale_group;
}

}  // namespace pytk
