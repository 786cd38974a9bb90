#include "binding/planner/planner.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "binding/errors.h"

namespace pytk {
namespace {

// Planning a tail is slow, so it is done only for the likeliest pairs of the best configs.
constexpr size_t configs_to_shorten = 16, tails_to_plan = 4;

// A server meets a new M at almost every step. A full cache, of about 2 MB, starts afresh.
constexpr size_t most_choices_kept = 1 << 12;

struct Question {
  Workload work;
  const Machine* machine;
  const Kernel* kernels;
  bool operator==(const Question&) const = default;
};
static_assert(std::has_unique_object_representations_v<Question>,
              "padding would make equal questions hash apart");

struct HashBytes {
  size_t operator()(const Question& question) const {
    return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&question), sizeof question});
  }
};

int64_t misses = 0;

// The tail stays in its first launch's family, for which the price of a second launch was measured.
Config best_tail(const Launches& way, const Machine& machine, Kernels kernels) {
  const std::vector<Config> configs = candidates(way.tail->work, machine, kernels);
  return *std::ranges::find(configs, way.first.family, &Config::family);
}

}  // namespace

std::vector<Config> candidates(const Workload& work, const Machine& machine, Kernels kernels) {
  std::vector<Config> configs;
  for (const Kernel& kernel : kernels) {
    if (kernel.info.gemm && work.is_served_by(*kernel.info.gemm))
      Family::of(*kernel.info.gemm).add_candidates(work, machine, kernel, configs);
  }
  std::ranges::stable_sort(configs, {}, &Config::microseconds);
  return configs;
}

std::vector<Launches> ways_to_launch(const Workload& work, const Machine& machine, Kernels kernels) {
  const std::vector<Config> configs = candidates(work, machine, kernels);
  if (configs.empty()) fail<TypeError>("no kernel serves this call: ", work.str());
  const Launches single{configs.front()};
  std::vector<Launches> ways;
  for (const Config& config : std::span(configs).first(std::min(configs.size(), configs_to_shorten))) {
    for (Axis axis : {Axis::m, Axis::n}) {
      const auto pair = with_a_tail(config, axis, machine);
      if (pair && pair->microseconds() < single.microseconds()) ways.push_back(*pair);
    }
  }
  std::ranges::stable_sort(ways, {}, &Launches::microseconds);
  ways.resize(std::min(ways.size(), tails_to_plan));
  for (Launches& way : ways) way.tail = best_tail(way, machine, kernels);
  ways.push_back(single);
  std::ranges::stable_sort(ways, {}, &Launches::microseconds);
  return ways;
}

Launches choose(const Workload& work, const Machine& machine, Kernels kernels) {
  static std::unordered_map<Question, Launches, HashBytes> kept;
  const Question question{work, &machine, kernels.data()};
  if (const auto known = kept.find(question); known != kept.end()) return known->second;
  ++misses;
  if (kept.size() == most_choices_kept) kept.clear();
  return kept.emplace(question, ways_to_launch(work, machine, kernels).front()).first->second;
}

int64_t choices_made() { return misses; }

}  // namespace pytk
