#include "binding/planner/family.h"

#include <algorithm>

#include "binding/errors.h"

namespace pytk {
namespace {

std::vector<const Family*>& families() {
  static std::vector<const Family*> all;
  return all;
}

}  // namespace

std::string Config::name() const {
  return text(kernel->info.name, " ", cluster.m, "x", cluster.n, "x", cluster.k,
              stream_k.exists() ? " stream" : "");
}

Family::Family(Name name) : name_(name) { families().push_back(this); }

const Family& Family::of(const GemmTraits& traits) {
  for (const Family* family : families()) {
    if (family->name_ == traits.family) return *family;
  }
  fail<RuntimeError>("pytk has no kernel family named ", traits.family.text);
}

bool Family::any_quantizes_x(int64_t rows) {
  return std::ranges::any_of(families(), [&](const Family* family) { return family->quantizes_x(rows); });
}

}  // namespace pytk
