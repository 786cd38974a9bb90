#include <cstring>

#include "binding/families/wgmma.h"
#include "binding/families/wgmma_cost.h"
#include "binding/python/checked_gemm.h"
#include "binding/python/module.h"

namespace pytk {
namespace {

// With `modelled_sms`, an H100 with so many SMs. Otherwise the call's own GPU, or else an H100.
const Machine& machine_for(const CheckedGemm& checked, int modelled_sms) {
  if (modelled_sms || !checked.hopper)
    return Machine::modelled(modelled_sms ? modelled_sms : Machine::h100_sms);
  const DeviceGuard guard(*checked.hopper);
  return Machine::of(*checked.hopper);
}

template <auto Ask>
auto ask_planner(const CheckedGemm& checked, int modelled_sms) {
  if (!checked.has_work()) fail<ValueError>("an empty product runs no kernel");
  const Workload work = Workload::of(checked.call, checked.problem, lay_out(checked.call, checked.problem));
  return Ask(work, machine_for(checked, modelled_sms), checked.kernels());
}

py::tuple extents(const ScaleShape& shape) {
  return py::make_tuple(shape.batches, shape.rows, shape.k_groups);
}

void bind_checked(py::module_& module) {
  using Self = const CheckedGemm&;
  py::class_<Copy>(module, "_Copy")
      .def_readonly("keyword", &Copy::keyword)
      .def_readonly("name", &Copy::name)
      .def_readonly("reason", &Copy::reason)
      .def_readonly("needs_aligned_rows", &Copy::needs_aligned_rows);
  py::class_<CheckedGemm>(module, "_CheckedGemm")
      .def(py::init([](const py::dict& call) { return CheckedGemm(GemmArguments(call.ptr())); }))
      .def_property_readonly("sizes",
                             [](Self self) {
                               const Problem& problem = self.problem;
                               return py::make_tuple(problem.batches, problem.m, problem.n, problem.k);
                             })
      .def_property_readonly("out_shape",
                             [](Self self) {
                               const auto sizes = self.problem.out_sizes.all();
                               return std::vector(sizes.begin(), sizes.end());
                             })
      .def_property_readonly("out_dtype",
                             [](Self self) { return py::handle(torch::dtype_object(self.problem.out_type)); })
      .def_property_readonly("x_scale_extents", [](Self self) { return extents(self.problem.x.scale); })
      .def_property_readonly("w_scale_extents", [](Self self) { return extents(self.problem.w.scale); })
      .def_property_readonly("bias_extents", [](Self self) { return extents(self.problem.bias); })
      .def_property_readonly("on_hopper", [](Self self) { return self.hopper != nullptr; })
      .def_property_readonly(
          "variants", [](Self self) { return std::pair(self.problem.x.variant, self.problem.w.variant); })
      .def("copies",
           [](Self self) { return self.has_work() ? lay_out(self.call, self.problem).copies : Copies{}; })
      .def("configs", ask_planner<candidates>, py::arg("modelled_sms") = 0)
      .def("ways", ask_planner<ways_to_launch>, py::arg("modelled_sms") = 0)
      .def("choice", ask_planner<choose>, py::arg("modelled_sms") = 0);
}

// A dense wgmma config's tasks: the block, the batch, the tile's row and column, and its range of K.
std::vector<std::array<int, 6>> tasks_of(const Config& config) {
  const TileOrder order = tile_order(config);
  const Cluster cluster = Cluster::of(config.cluster);
  std::vector<std::array<int, 6>> tasks;
  for (int block = 0; block < config.blocks(); ++block) {
    TileIndex tile;
    for (int round = 0; (tile = order.tile(cluster, block, round)).k_iters; ++round)
      tasks.push_back({block, tile.batch, tile.row, tile.col, tile.k_begin, tile.k_iters});
  }
  return tasks;
}

void bind_config(py::module_& module) {
  using Self = const Config&;
  py::class_<Config>(module, "_Config")
      .def_property_readonly("family", [](Self self) { return std::string(self.traits().family.text); })
      .def_property_readonly("kernel", [](Self self) { return self.kernel->info.name; })
      .def_property_readonly("tile",
                             [](Self self) {
                               const GemmTraits& traits = self.traits();
                               return py::make_tuple(traits.tile_m, traits.tile_n, traits.tile_k);
                             })
      .def_property_readonly("stages", [](Self self) { return self.traits().stages; })
      .def_readonly("threads", &Config::threads)
      .def_readonly("shared_bytes", &Config::shared_bytes)
      .def_property_readonly(
          "cluster", [](Self self) { return py::make_tuple(self.cluster.m, self.cluster.n, self.cluster.k); })
      .def_property_readonly("blocks", &Config::blocks)
      .def_property_readonly("sizes", [](Self self) { return py::make_tuple(self.work.m, self.work.n); })
      .def_readonly("microseconds", &Config::microseconds)
      .def("tasks", tasks_of);
  py::class_<Launches>(module, "_Launches")
      .def(py::init([](Self config) { return Launches{config}; }))
      .def_readonly("first", &Launches::first)
      .def_readonly("tail", &Launches::tail)
      .def_property_readonly("tail_origin", [](const Launches& self) {
        return py::make_tuple(self.tail_origin.row, self.tail_origin.col);
      });
  py::implicitly_convertible<Config, Launches>();
}

// What the cost model would say of wgmma configs with other constants, on an H100 with this memory rate.
std::vector<double> predict_with(const std::vector<const Config*>& configs, const std::vector<double>& values,
                                 double bytes_per_us) {
  CostConstants constants;
  if (values.size() * sizeof(double) != sizeof constants)
    fail<ValueError>("give every constant of the cost model");
  std::memcpy(static_cast<void*>(&constants), values.data(), sizeof constants);
  Machine machine = Machine::modelled(Machine::h100_sms);
  machine.bytes_per_us = bytes_per_us;
  std::vector<double> times;
  for (const Config* config : configs) times.push_back(predict_microseconds(*config, machine, constants));
  return times;
}

}  // namespace

void bind_planner(py::module_& module) {
  bind_config(module);
  bind_checked(module);
  module.def("_choices_made", choices_made);
  module.def("_predict_microseconds", predict_with);
}

}  // namespace pytk
