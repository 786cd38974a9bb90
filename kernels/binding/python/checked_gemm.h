// A call that has passed its checks.
#pragma once

#include "binding/errors.h"
#include "binding/planner/planner.h"
#include "binding/python/arguments.h"
#include "binding/runtime/builtin.h"
#include "binding/runtime/jit_unit.h"

namespace pytk {

struct CheckedGemm {
  GemmCall call;
  Problem problem;
  const Device* hopper;

  explicit CheckedGemm(const GemmArguments& arguments) {
    arguments.read(call);
    problem = check_gemm(call);
    const Tensor& x = call.x.data;
    hopper = hopper_of(x);
    if (call.options.unit && !hopper && x.place.kind != Place::meta)
      fail<ValueError>(x.name, " is on ", x.place.str(), "; a JIT unit's kernels run only on a Hopper GPU");
  }

  bool has_work() const { return !problem.empty() && problem.k > 0; }

  Kernels kernels() const { return call.options.unit ? call.options.unit->kernels : builtin_kernels(); }
};

}  // namespace pytk
