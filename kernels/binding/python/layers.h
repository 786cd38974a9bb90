// What the layers' entry points share. Each is first tried on its arguments as they came, and gives None for
// anything unusual or wrong. Python then checks them, and names the fault or prepares the call.
#pragma once

#include "binding/call/product.h"
#include "binding/python/arguments.h"
#include "binding/python/module.h"
#include "binding/rowwise/row_pass.h"

namespace pytk {

// The fields of pytk._formats.base.Launchable.
struct Launchable {
  GemmArguments arguments;
  int n, k;
  Quantizing quantizing;
  int row_unit;

  // `x` stands in until the layer replaces it. A bias of None leaves the keywords' own.
  Launchable(py::handle fields, py::handle x, py::handle bias);
  // `product` must be new.
  void read(Product& product) const;
};

// The tensors of a call, to ask once whether any needs torch's dispatcher.
class Inputs {
 public:
  Inputs(std::initializer_list<py::handle> given);
  void add(const Launchable& weight);
  bool need_dispatcher() const { return torch::needs_dispatcher({objects_, count_}); }

 private:
  PyObject* objects_[8 + 4 * most_joined];
  size_t count_ = 0;
};

// A tensor's leading dimensions as one. It is absent if they do not fold, or if the tensor is lazily negated.
Tensor as_rows(const Tensor& tensor);

// Whether a tensor has x's device and leading sizes, and so many columns.
bool is_beside(const Tensor& tensor, const Tensor& x, int64_t cols);

// A new tensor, or for quantised rows the two that `pytk.quantize` would return. `out` has the type and the
// quantising, and gets the matrices.
py::object allocate_rows(py::handle on_device_of, const Dims& sizes, RowsOut& out);

// What `check` returns, or false if it finds a fault in the arguments.
bool passes(auto check) {
  try {
    return check();
  } catch (const std::logic_error&) {
    return false;
  }
}

// Calls `run` on a launcher that has the dry run's workspace.
void launch_after(const Launcher& dry, const Device& device, py::handle on_device_of, auto run) {
  torch::Owned workspace;
  if (dry.workspace_bytes)
    workspace = torch::new_empty(on_device_of.ptr(), {dry.workspace_bytes}, DType::uint8);
  Launcher launcher(device, torch::current_stream(device.ordinal),
                    workspace ? read_optional(workspace.get(), "the workspace").data : nullptr);
  run(launcher);
}

// The tensor's own GPU, or else an H100.
const Machine& machine_to_explain(const Tensor& tensor);

}  // namespace pytk
