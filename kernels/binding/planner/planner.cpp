#include "binding/planner/planner.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "binding/errors.h"
#include "binding/runtime/builtin.h"

namespace pytk {
namespace {

// A server meets a new M at almost every step. A full cache, of about 1 MB, starts afresh.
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
  // Every call pays for this, so it is a plain sum of products, which do not wait for each other.
  size_t operator()(const Question& question) const {
    uint64_t hash = 0, factor = 1;
#pragma GCC unroll 32
    for (uint64_t word : std::bit_cast<std::array<uint64_t, sizeof question / 8>>(question))
      hash += word * (factor *= 0x9e3779b97f4a7c15);
    return hash;
  }
};

std::unordered_map<Question, std::optional<Config>, HashBytes> kept;
int64_t misses = 0;
Tuning tuning;

std::optional<Config> choose_afresh(const Workload& work, const Machine& machine, Kernels kernels) {
  std::vector<Config> configs = candidates(work, machine, kernels);
  if (configs.empty()) return std::nullopt;
  const bool may_be_tuned = tuning && !machine.card.empty() && kernels.data() == builtin_kernels().data();
  const std::optional<size_t> tuned = may_be_tuned ? Tuning(tuning)(machine, configs) : std::nullopt;
  Config& chosen = configs.at(tuned.value_or(0));
  chosen.is_tuned = tuned.has_value();
  return chosen;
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

void set_tuning(Tuning replacement) {
  tuning = std::move(replacement);
  kept.clear();
}

const Config* find_choice(const Workload& work, const Machine& machine, Kernels kernels) {
  const Question question{work, &machine, kernels.data()};
  auto known = kept.find(question);
  if (known == kept.end()) {
    ++misses;
    const std::optional<Config> chosen = choose_afresh(work, machine, kernels);
    if (kept.size() >= most_choices_kept) kept.clear();
    known = kept.insert_or_assign(question, chosen).first;
  }
  return known->second ? &*known->second : nullptr;
}

Config choose(const Workload& work, const Machine& machine, Kernels kernels) {
  const Config* chosen = find_choice(work, machine, kernels);
  if (!chosen) fail<TypeError>("no kernel serves this call: ", work.str());
  return *chosen;
}

int64_t choices_made() { return misses; }

}  // namespace pytk
