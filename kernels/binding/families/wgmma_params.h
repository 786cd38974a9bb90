// Fills a kernel's globals, part by part. Each kind of parameters has one function that makes them.
#pragma once

#include <new>

#include "binding/planner/family.h"

namespace pytk {

// What those functions are given.
struct Launch {
  const GemmLayout& layout;
  const Config& config;
  const Workload& work;
  const GemmTraits& traits;
};

void fill_globals(const Launch& launch, char* globals);

L2Policy w_policy(const Launch& launch);

void add_filler(Name kind, void (*fill)(const Launch&, void* params, void* maps));

template <auto Make, class Params, class... Maps>
void add_filler_for(Params (*)(const Launch&, Maps&...)) {
  add_filler(Params::kind, [](const Launch& launch, void* params, [[maybe_unused]] void* maps) {
    new (params) Params(Make(launch, *static_cast<Maps*>(maps)...));
  });
}

// Each takes a Launch, and its parameters' Maps if they have any, and returns the parameters.
template <auto... Makers>
bool add_params() {
  (add_filler_for<Makers>(Makers), ...);
  return true;
}

}  // namespace pytk
