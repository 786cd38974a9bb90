#include <map>

#include "binding/call/aliasing.h"
#include "binding/python/arguments.h"
#include "binding/python/bound.h"
#include "binding/python/module.h"

namespace pytk {
namespace {

using Unit = JitUnit;

// Units are never unloaded: captured graphs and the planner's cache point into them. Equal ones are shared.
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

// What Python cannot check of a plan's call: storage, overlaps and the range of numbers.
void check_plan_memory(py::handle d, py::handle c, const py::kwargs& other_inputs) {
  const Tensor out = torch::read_tensor(d.ptr(), "out");
  check_own_memory(out);
  for (const auto& [name, input] : other_inputs) {
    Scale read;
    read_scale(input.ptr(), PyUnicode_AsUTF8(name.ptr()), read);
    if (read.tensor) check_apart(out, read.tensor);
  }
  if (!c.is_none()) check_apart_or_same(out, torch::read_tensor(c.ptr(), "C"));
}

}  // namespace

void bind_units(py::module_& module) {
  module.def("_check_plan_memory", check_plan_memory);
  module.def("_load_unit", load, py::return_value_policy::reference);
  py::class_<Unit>(module, "_Unit").def("member_types", member_types).def("run_bound", run_bound);
}

}  // namespace pytk
