// pytk._C. Only `fp8_gemm` is public; the names with an underscore serve pytk's own Python.
#include "module.h"

#include <algorithm>

#include "arguments.h"
#include "dispatch.h"
#include "warp_kernels.h"

namespace pytk {
namespace {

// A checked call, for the Python code that handles whatever cannot be launched as it stands.
struct CheckedGemm {
  GemmCall call;
  Problem problem;
  const Device* hopper;

  explicit CheckedGemm(const GemmArguments& arguments)
      : call(arguments.read()), problem(check_gemm(call)), hopper(hopper_of(call.x)) {}

  bool has_work() const { return !problem.empty() && problem.k > 0; }

  std::vector<std::pair<std::string, std::string>> copies() const {
    std::vector<std::pair<std::string, std::string>> named;
    if (!has_work()) return named;
    for (const Copy& copy : lay_out(call, problem).copies) named.emplace_back(copy.argument, copy.reason);
    return named;
  }

  Workload workload() const {
    if (!has_work()) fail<ValueError>("an empty product runs no kernel");
    return workload_of(call, problem, lay_out(call, problem));
  }

  // A model with this many SMs, or else the call's own GPU, or else a model of an H100.
  Machine machine(int modelled_sms) const {
    if (modelled_sms || !hopper) return Machine::modelled(modelled_sms ? modelled_sms : 132);
    const DeviceGuard guard(*hopper);
    return machine_of(*hopper);
  }

  std::vector<Config> configs(int modelled_sms) const {
    return candidates(workload(), machine(modelled_sms), builtin_kernels());
  }

  std::vector<Launches> ways(int modelled_sms) const {
    return ways_to_launch(workload(), machine(modelled_sms), builtin_kernels());
  }
};

// Returns out, or None where the call needs more than one launch on Hopper.
py::object launch(const GemmArguments& arguments, const Launches* forced) {
  const CheckedGemm checked(arguments);
  if (!checked.hopper || !checked.has_work()) return py::none();
  GemmLayout layout = lay_out(checked.call, checked.problem);
  if (!layout.copies.empty()) return py::none();
  if (forced && forced->whole() != checked.workload())
    fail<ValueError>("this config was planned for another call");

  auto out = py::reinterpret_borrow<py::object>(arguments.out);
  if (checked.call.out) {
    torch::mark_written(arguments.out);
  } else {
    out = py::reinterpret_steal<py::object>(
        torch::new_empty(arguments.x, checked.problem.out_sizes, checked.problem.out_type).release());
    layout.out.data = torch::read_tensor(out.ptr(), "out").data;
  }
  const CUstream stream = torch::current_stream(checked.hopper->ordinal);
  if (const auto plan = forced ? std::nullopt : plan_warps(checked.call, layout, checked.hopper->sms)) {
    launch_warps(*checked.hopper, stream, checked.call, layout, *plan);
  } else {
    launch_gemm(*checked.hopper, stream, layout, workload_of(checked.call, checked.problem, layout), forced);
  }
  return out;
}

// Set once by pytk._ops, and never released.
py::handle general_path;

py::object gemm(py::handle call) {
  const auto arguments = GemmArguments::of(call.ptr());
  const bool dispatch = arguments.needs_dispatcher();
  py::object out = dispatch ? py::none() : launch(arguments, nullptr);
  return out.is_none() ? general_path(call, dispatch) : out;
}

py::object fp8_gemm(py::handle a, py::handle b, py::handle c) {
  if (!torch::is_tensor(c.ptr()))
    fail<TypeError>("out must be a torch.Tensor; got ", Py_TYPE(c.ptr())->tp_name);
  const py::none none;
  return gemm(py::make_tuple(a, b, c, none, none, none, none, none, false, false, none,
                             int(Function::fp8_gemm), none, none, none, none));
}

void translate(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const TypeError& wrong_type) {
    PyErr_SetString(PyExc_TypeError, wrong_type.what());
  } catch (const PythonError&) {
  }
}

// Every eager call comes this way, so it skips pybind11's search for an overload.
PyObject* gemm_entry(PyObject*, PyObject* call) {
  try {
    return gemm(call).release().ptr();
  } catch (...) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

py::tuple extents(const ScaleShape& shape) {
  return py::make_tuple(shape.batches, shape.rows, shape.k_groups);
}

void bind_checked(py::module_& module) {
  using Self = const CheckedGemm&;
  py::class_<CheckedGemm>(module, "_CheckedGemm")
      .def(py::init([](py::handle call) { return CheckedGemm(GemmArguments::of(call.ptr())); }))
      .def_property_readonly("sizes",
                             [](Self self) {
                               return py::make_tuple(self.problem.batches, self.problem.m, self.problem.n,
                                                     self.problem.k);
                             })
      .def_property_readonly("out_dtype",
                             [](Self self) { return py::handle(torch::dtype_object(self.problem.out_type)); })
      .def_property_readonly("x_scale_extents", [](Self self) { return extents(self.problem.x_scale); })
      .def_property_readonly("w_scale_extents", [](Self self) { return extents(self.problem.w_scale); })
      .def_property_readonly("bias_extents", [](Self self) { return extents(self.problem.bias); })
      .def_property_readonly("on_hopper", [](Self self) { return self.hopper != nullptr; })
      .def_property_readonly("blocked_scales",
                             [](Self self) {
                               return py::make_tuple(self.problem.x_blocks == Nvfp4Layout::blocked,
                                                     self.problem.w_blocks == Nvfp4Layout::blocked);
                             })
      .def("warp_plan",
           [](Self self) -> py::object {
             const auto plan = plan_warps(self.call, lay_out(self.call, self.problem), self.machine(0).sms);
             if (!plan) return py::none();
             return py::make_tuple(plan->kernel, plan->blocks, plan->threads, plan->shared_bytes);
           })
      .def("copies", &CheckedGemm::copies)
      .def("configs", &CheckedGemm::configs, py::arg("modelled_sms") = 0)
      .def("ways", &CheckedGemm::ways, py::arg("modelled_sms") = 0)
      .def("tasks", [](Self self, const Config& config) {
        const DenseSchedule schedule = config.schedule();
        std::vector<std::tuple<int, int, int, int, int, int>> tasks;
        for (int block = 0; block < config.blocks(); ++block) {
          Task task;
          for (int round = 0; (task = schedule.task(block, round)).k_iters; ++round) {
            tasks.emplace_back(block, task.batch, task.tile_row, task.tile_col, task.k_begin, task.k_iters);
          }
        }
        return tasks;
      });
}

void bind_config(py::module_& module) {
  using Self = const Config&;
  py::class_<Config>(module, "_Config")
      .def_property_readonly("kernel", [](Self self) { return self.kernel->info.name; })
      .def_property_readonly("tile",
                             [](Self self) {
                               const GemmTraits& traits = *self.kernel->info.gemm;
                               return py::make_tuple(traits.tile_m, traits.tile_n, traits.tile_k);
                             })
      .def_property_readonly("stages", [](Self self) { return self.kernel->info.gemm->stages; })
      .def_property_readonly("threads", [](Self self) { return self.kernel->info.threads; })
      .def_property_readonly("shared_bytes", [](Self self) { return self.kernel->info.shared_bytes; })
      .def_property_readonly(
          "cluster", [](Self self) { return py::make_tuple(self.cluster.m, self.cluster.n, self.cluster.k); })
      .def_property_readonly("blocks", &Config::blocks)
      .def_property_readonly("sizes", [](Self self) { return py::make_tuple(self.work.m, self.work.n); })
      .def_readonly("microseconds", &Config::microseconds);
  py::class_<Launches>(module, "_Launches")
      .def(py::init([](Self config) { return Launches{config}; }))
      .def_readonly("first", &Launches::first)
      .def_readonly("rest", &Launches::rest)
      .def_property_readonly("cut",
                             [](const Launches& self) { return py::make_tuple(self.cut.row, self.cut.col); });
  py::implicitly_convertible<Config, Launches>();
}

void bind_questions(py::module_& module) {
  module.def("_is_on_hopper", [](py::handle tensor, const char* name) {
    return hopper_of(torch::read_tensor(tensor.ptr(), name)) != nullptr;
  });
  module.def("_needs_dispatcher", [](const py::tuple& tensors) {
    return torch::needs_dispatcher({PySequence_Fast_ITEMS(tensors.ptr()), tensors.size()});
  });
}

}  // namespace
}  // namespace pytk

PYBIND11_MODULE(_C, module) {
  using namespace pytk;
  py::register_local_exception_translator(translate);
  bind_config(module);
  bind_checked(module);
  bind_questions(module);
  bind_conversions(module);
  bind_units(module);
  module.def("fp8_gemm", fp8_gemm, py::arg("A"), py::arg("B"), py::arg("C"),
             "C = A @ B.T for FP8 tensors A and B, with every check of pytk.fp8_gemm. Returns C.");
  static PyMethodDef entries[] = {{"_gemm", gemm_entry, METH_O}, {}};
  if (PyModule_AddFunctions(module.ptr(), entries) != 0) throw py::error_already_set();
  module.def(
      "_launch_gemm",
      [](py::handle call, const Launches* forced) { return launch(GemmArguments::of(call.ptr()), forced); },
      py::arg("call"), py::arg("forced") = nullptr);
  module.def("_are_plain_tensors", [](const std::vector<py::handle>& tensors) {
    return !torch::is_transforming() &&
           std::ranges::all_of(tensors, [](py::handle t) { return torch::is_plain(t.ptr()); });
  });
  module.def("_default_out_dtype", [](py::handle input, bool adjusted) {
    return py::handle(
        torch::dtype_object(default_out_type(torch::read_dtype(input.ptr(), "x's dtype"), adjusted)));
  });
  module.def("_set_general_path", [](py::object path) { general_path = path.release(); });
  module.def("_set_builtin_unit", set_builtin_unit);
  module.def("_kernel_names", [] {
    std::vector<std::string> names;
    for (const Kernel& kernel : builtin_kernels()) names.push_back(kernel.info.name);
    return names;
  });
  module.def("_driver_advice", driver_advice);
  module.attr("_cuda_version") = CUDA_VERSION;
}
