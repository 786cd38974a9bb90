#include <map>

#include "arguments.h"
#include "bound.h"
#include "fused.h"
#include "module.h"
#include "overlap.h"

namespace pytk {
namespace {

using Unit = DescribedUnit;

// Units are never unloaded: captured graphs and the planner's table point into them. Equal ones are shared.
Unit* load(const std::string& name, const std::string& description, const std::vector<std::string>& cubins,
           const std::vector<std::pair<int, std::string>>& symbols) {
  static std::map<std::pair<std::string, std::vector<std::string>>, Unit> loaded;
  return &loaded.try_emplace({name, cubins}, name, description, cubins, symbols).first->second;
}

// For each member of a template's globals, its torch dtype or the Python type of its values.
py::list member_types(const Unit& unit) {
  py::list types;
  for (const BoundMember& member : unit.members) {
    PyTypeObject* scalar = member.kind == BoundMember::real   ? &PyFloat_Type
                           : member.kind == BoundMember::flag ? &PyBool_Type
                                                              : &PyLong_Type;
    types.append(py::handle(member.kind == BoundMember::tensor ? torch::dtype_object(member.type)
                                                               : reinterpret_cast<PyObject*>(scalar)));
  }
  return types;
}

void run_bound(const Unit& unit, const py::tuple& arguments, int first_output,
               std::optional<std::array<int, 3>> grid) {
  launch_bound(unit, {{PySequence_Fast_ITEMS(arguments.ptr()), arguments.size()}, first_output, grid});
}

void run_fused(const Unit& unit, py::handle gemm, py::handle c, py::handle alpha, py::handle beta,
               std::optional<std::array<int, 3>> cluster) {
  if (!unit.members.empty()) fail<ValueError>("the source is not a plan's");
  const auto arguments = GemmArguments::of(gemm.ptr());
  FusedCall call{arguments.read(), c.is_none() ? Tensor{} : torch::read_tensor(c.ptr(), "C"),
                 read_scale(alpha.ptr(), "alpha"), read_scale(beta.ptr(), "beta")};
  if (cluster) call.cluster = {(*cluster)[0], (*cluster)[1], (*cluster)[2]};
  launch_fused(unit.kernels, call);
  torch::mark_written(arguments.out);
}

// What Python cannot check of a plan's call: storage, overlaps and the range of numbers.
void check_plan_memory(py::handle a, py::handle b, py::handle c, py::handle alpha, py::handle beta,
                       py::handle a_scale, py::handle b_scale, py::handle d) {
  const Tensor out = torch::read_tensor(d.ptr(), "out");
  const std::pair<py::handle, const char*> inputs[] = {{a, "A"},
                                                       {b, "B"},
                                                       {c, "C"},
                                                       {alpha, "alpha"},
                                                       {beta, "beta"},
                                                       {a_scale, "A_scale"},
                                                       {b_scale, "B_scale"}};
  for (const auto& [object, name] : inputs) {
    const Tensor input = read_scale(object.ptr(), name).tensor;
    // Each thread reads its elements of C before it writes them, so C may be the output itself.
    const bool in_place = input && input.name == std::string("C") && input.data == out.data &&
                          input.sizes == out.sizes && input.strides == out.strides && input.type == out.type;
    in_place ? check_no_overlap(out, {}) : check_no_overlap(out, {&input});
  }
}

}  // namespace

void bind_units(py::module_& module) {
  module.def("_check_plan_memory", check_plan_memory);
  module.def("_load_unit", load, py::return_value_policy::reference);
  py::class_<Unit>(module, "_Unit")
      .def("member_types", member_types)
      .def("run_bound", run_bound)
      .def("run_fused", run_fused);
}

}  // namespace pytk
