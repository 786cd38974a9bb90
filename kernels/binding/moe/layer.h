// A mixture-of-experts layer as a list of launches. pytk/_moe has checked its arguments.
#pragma once

#include "abi/moe.h"
#include "binding/planner/family.h"

namespace pytk {

// One of an expert's two products. The call has every expert's w and bias, and the layer gives it an x.
struct Product {
  GemmCall call;
  int n, k;
  Quantizing quantizing;

  int padded_k() const { return call.w.prepacked ? int(call.w.prepacked->k) : k; }
  // Of x, as the tensor cores get it.
  DType x_type(DType tokens) const;
};

enum class MoePath {
  few_tokens,  // two launches, and no sort
  gathered,    // the first GEMM gathers its rows, and its epilogue activates and quantises
  fused,       // the same epilogue, on rows that have been copied into order
  general,     // a kernel of its own activates and quantises, so that any GEMM will do
};

struct MoeCall {
  Tensor x, ids, weights, map, out;
  Product first, second;
  ExpertActivation activation;
  std::optional<MoePath> path;  // for tests and tools

  int tokens() const { return int(x.sizes[0]); }
  int top_k() const { return int(ids.sizes[1]); }
  int pairs() const { return tokens() * top_k(); }
  int experts() const { return int(first.call.w.data.sizes[0]); }
  int id_count() const { return map ? int(map.sizes[0]) : experts(); }
  Choices choices() const;
  // Those that have an expert here, and the experts that they use, if every id is equally likely.
  double expected_pairs() const;
  double expected_experts() const;
};

// What a path does with its workspace and its launches. A dry run only takes note of them.
class Launcher {
 public:
  // A dry run.
  explicit Launcher(const Machine& machine) : machine(machine) {}
  Launcher(const Device& device, CUstream stream, char* workspace)
      : machine(Machine::of(device)), device_(&device), stream_(stream), workspace_(workspace) {}

  // A matrix in the workspace, whose rows are padded to a multiple of `row_padding`.
  Tensor matrix(int64_t rows, int64_t cols, DType type);
  // Matrices after a `reuse` overlie those since its `mark`.
  int64_t mark() const { return used_; }
  void reuse(int64_t mark) { used_ = mark; }

  void kernel(const std::string& name, const LaunchShape& shape, const void* globals);
  void gemm(GemmLayout& layout, const Workload& work);
  void quantize_groups(const Tensor& wide, const Tensor& narrow, const Tensor& scales);

  // Any aligned address will do for planning.
  static inline char* const anywhere = reinterpret_cast<char*>(1 << 20);

  const Machine& machine;
  int64_t workspace_bytes = 0;
  // Only a dry run fills these.
  std::vector<std::string> kernels;
  std::vector<Config> gemms;

 private:
  const Device* device_ = nullptr;
  CUstream stream_ = nullptr;
  char* workspace_ = anywhere;
  int64_t used_ = 0;
};

// A grouped GEMM that is checked and laid out, apart from its output.
struct ProductLayout {
  GemmLayout layout;
  Workload work;

  // `scales` are x's, where it is quantised. With no `x`, the layout is good for w alone.
  ProductLayout(const MoeCall& moe, const Product& product, const Tensor& x = {}, const Tensor& scales = {},
                const Tensor& ends = {});
};

// A tensor that is not Python's.
Tensor view_of(const void* data, DType type, const Dims& sizes, const Dims& strides);
StridedMatrices as_matrix(const Tensor& tensor);

bool few_tokens_serves(const MoeCall& moe);
void run_few_tokens(const MoeCall& moe, Launcher& launcher);

bool sorted_serves(const MoeCall& moe, MoePath path);
void run_sorted(const MoeCall& moe, MoePath path, Launcher& launcher);

MoePath choose_path(const MoeCall& moe, const Machine& machine);
void run_moe(const MoeCall& moe, MoePath path, Launcher& launcher);

}  // namespace pytk
