// Python's keyword arguments to a GemmCall.
#pragma once

#include "binding/call/call.h"
#include "binding/torch/torch_api.h"

namespace pytk {

// Python's and NumPy's numbers of this kind, "Real" or "Integral", but no bool.
bool is_number(PyObject* object, const char* kind);
// `scale` must be new. None leaves it so.
void read_scale(PyObject* object, const char* name, Scale& scale);
bool read_flag(PyObject* object, const char* name);

// Every keyword of a call, with its type in the torch op that pytk/_ops/library.py makes from this list. A
// Scale is a tensor or a number. The op has no argument whose type is empty.
//
// Exported programs hold the op's arguments by position, so a new one goes after those that have a type.
#define PYTK_GEMM_KEYWORDS(KEYWORD)                                                 \
  KEYWORD(x, "Tensor")                                                              \
  KEYWORD(w, "Tensor")                                                              \
  KEYWORD(x_scale, "Scale")                                                         \
  KEYWORD(w_scale, "Scale")                                                         \
  KEYWORD(w_format, "str?")                                                         \
  KEYWORD(w_shape, "SymInt[]?") /* N and K, where w is prepacked */                 \
  KEYWORD(x_name, "str?")       /* for messages; its scale is <name>_scale */       \
  KEYWORD(w_name, "str?")                                                           \
  KEYWORD(offsets, "Tensor?")                                                       \
  KEYWORD(global_scale, "Scale")                                                    \
  KEYWORD(bias, "Tensor?")                                                          \
  KEYWORD(out_scale, "Scale")                                                       \
  KEYWORD(out_dtype, "ScalarType?")                                                 \
  KEYWORD(fast_accum, "bool")                                                       \
  KEYWORD(batch_invariant, "bool")                                                  \
  KEYWORD(max_sms, "int?")                                                          \
  KEYWORD(only_fp8, "bool")                                                         \
  KEYWORD(x_is_vector, "bool")                                                      \
  KEYWORD(out, "")                                                                  \
  KEYWORD(addend, "")                                                               \
  KEYWORD(alpha, "")                                                                \
  KEYWORD(beta, "")                                                                 \
  KEYWORD(gated, "")                                                                \
  KEYWORD(k_ends, "")     /* each batch takes one group of K; see abi/k_groups.h */ \
  KEYWORD(accumulate, "") /* add to what out holds */                               \
  KEYWORD(unit, "")                                                                 \
  KEYWORD(cluster, "")

// Borrowed references. A keyword that was not given is null.
class GemmArguments {
 public:
#define PYTK_ENUMERATOR(name, type) name,
  enum Keyword { PYTK_GEMM_KEYWORDS(PYTK_ENUMERATOR) count };
#undef PYTK_ENUMERATOR

  struct Entry {
    const char *name, *op_type;
  };
#define PYTK_ENTRY(name, type) {#name, type},
  static constexpr Entry entries[] = {PYTK_GEMM_KEYWORDS(PYTK_ENTRY)};
#undef PYTK_ENTRY

  GemmArguments() = default;
  // Of a vectorcall.
  GemmArguments(PyObject* const* values, PyObject* names);
  explicit GemmArguments(PyObject* dict);

  PyObject*& operator[](Keyword keyword) { return values_[keyword]; }
  PyObject* operator[](Keyword keyword) const { return values_[keyword]; }

  bool needs_dispatcher() const;
  // `call` must be new. It is some kilobytes, of which only the arguments that were given are touched.
  void read(GemmCall& call) const;
  torch::Owned as_dict() const;

 private:
  PyObject* values_[count] = {};
};

}  // namespace pytk
