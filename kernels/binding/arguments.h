// Python arguments to a GemmCall.
#pragma once

#include "problem.h"
#include "torch_api.h"

namespace pytk {

// Python's and NumPy's numbers of this kind, "Real" or "Integral", but no bool.
bool is_number(PyObject* object, const char* kind);
Scale read_scale(PyObject* object, const char* name);
bool read_flag(PyObject* object, const char* name);

// The tuple that pytk._ops.call.GemmCall names, in its order.
struct GemmArguments {
  PyObject *x, *w, *out, *x_scale, *w_scale, *bias, *out_scale;
  PyObject *out_dtype, *fast_accum, *batch_invariant, *max_sms, *function, *offsets;
  PyObject *x_blocks, *w_blocks, *packed_shape;

  static GemmArguments of(PyObject* tuple);
  bool needs_dispatcher() const;
  GemmCall read() const;
};

}  // namespace pytk
