#include <cstring>

#include "binding/families/wgmma_cost.h"
#include "binding/planner/launch.h"
#include "binding/python/checked_gemm.h"
#include "binding/python/module.h"

namespace pytk {
namespace {

// With `modelled_sms`, an H100 with so many SMs and this memory rate. Otherwise the call's own GPU, or else
// an H100.
const Machine& machine_for(const CheckedGemm& checked, int modelled_sms, double bytes_per_us) {
  if (modelled_sms || !checked.hopper)
    return Machine::modelled(modelled_sms ? modelled_sms : Machine::h100_sms, bytes_per_us);
  const DeviceGuard guard(*checked.hopper);
  return Machine::of(*checked.hopper);
}

template <auto Ask>
auto ask_planner(const CheckedGemm& checked, int modelled_sms, double bytes_per_us) {
  if (!checked.has_work()) fail<ValueError>("an empty product runs no kernel");
  const Workload work = Workload::of(checked.call, checked.problem, lay_out(checked.call, checked.problem));
  return Ask(work, machine_for(checked, modelled_sms, bytes_per_us), checked.kernels());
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
      .def_property_readonly("card",
                             [](Self self) { return machine_for(self, 0, Machine::h100_bytes_per_us).card; })
      .def_property_readonly(
          "variants", [](Self self) { return std::pair(self.problem.x.variant, self.problem.w.variant); })
      .def("copies",
           [](Self self) { return self.has_work() ? lay_out(self.call, self.problem).copies : Copies{}; })
      .def("configs", ask_planner<candidates>, py::arg("modelled_sms") = 0,
           py::arg("bytes_per_us") = Machine::h100_bytes_per_us)
      .def("choice", ask_planner<choose>, py::arg("modelled_sms") = 0,
           py::arg("bytes_per_us") = Machine::h100_bytes_per_us);
}

// A dense wgmma config's tasks: the block, the batch, the tile's row and column, and its range of K.
std::vector<std::array<int, 6>> tasks_of(const Config& config) {
  const TileOrder& order = config.order;
  const Cluster cluster = Cluster::of(config.cluster);
  std::vector<std::array<int, 6>> tasks;
  const StreamKWave& wave = config.stream_k;
  for (int block = 0; block < config.blocks(); ++block) {
    const auto tile_in = [&](int round) {
      if (round < wave.round) return order.tile(cluster, block, round);
      const StreamKShare share = wave.share(block / cluster.size(), round - wave.round);
      TileIndex tile = order.tile(cluster, share.patch * cluster.size() + block % cluster.size(), wave.round);
      tile.k_begin = share.k_begin, tile.k_iters = share.k_iters;
      return tile;
    };
    TileIndex tile;
    for (int round = 0; (tile = tile_in(round)).k_iters; ++round)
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
      .def_property_readonly("name", &Config::name)
      .def_property_readonly("workload", [](Self self) { return self.work.key(); })
      .def_property_readonly("streams_k", [](Self self) { return self.stream_k.exists(); })
      .def_readonly("is_tuned", &Config::is_tuned)
      .def_property_readonly("workspace_bytes", workspace_bytes)
      .def_readonly("microseconds", &Config::microseconds)
      .def("tasks", tasks_of);
}

// What the cost model would say of wgmma configs with other constants, on an H100 with this memory rate.
std::vector<double> predict_with(const std::vector<const Config*>& configs, const std::vector<double>& values,
                                 double bytes_per_us) {
  CostConstants constants;
  if (values.size() * sizeof(double) != sizeof constants)
    fail<ValueError>("give every constant of the cost model");
  std::memcpy(static_cast<void*>(&constants), values.data(), sizeof constants);
  const Machine& machine = Machine::modelled(Machine::h100_sms, bytes_per_us);
  std::vector<double> times;
  for (const Config* config : configs) times.push_back(predict_microseconds(*config, machine, constants));
  return times;
}

// `find` takes the card, the workload's key and a function that lists the candidates' names. It is never
// released, since the planner outlives Python.
void set_python_tuning(py::object find) {
  if (find.is_none()) return set_tuning({});
  set_tuning([find = find.release()](const Machine& machine, const std::vector<Config>& configs) {
    const py::cpp_function list_names([&] {
      std::vector<std::string> names;
      for (const Config& config : configs) names.push_back(config.name());
      return names;
    });
    return find(machine.card, configs.front().work.key(), list_names).cast<std::optional<size_t>>();
  });
}

}  // namespace

void bind_planner(py::module_& module) {
  bind_config(module);
  bind_checked(module);
  module.def("_set_tuning", set_python_tuning);
  module.def("_choices_made", choices_made);
  module.def("_predict_microseconds", predict_with);
}

}  // namespace pytk
