// For calls that are several launches over one workspace. Each runs twice: dry, to find the workspace's size
// or to be explained, and then for real.
#pragma once

#include "abi/fused.h"
#include "binding/planner/family.h"

namespace pytk {

struct Rows {
  Tensor values, scales;  // the second only where they are quantised
};

class Launcher {
 public:
  // A dry run.
  explicit Launcher(const Machine& machine) : machine(machine) {}
  Launcher(const Device& device, CUstream stream, char* workspace)
      : machine(Machine::of(device)),
        device_(&device),
        stream_(stream),
        workspace_(workspace ? workspace : anywhere) {}

  // A matrix in the workspace, whose rows are padded to a multiple of `row_padding`.
  Tensor matrix(int64_t rows, int64_t cols, DType type);
  // The same for a GEMM's x. Neighbouring rows' scales lie side by side, where TMA can fetch them.
  Rows rows(int64_t count, int64_t cols, DType type, Quantizing quantizing);
  // Matrices after a `reuse` overlie those since its `mark`.
  int64_t mark() const { return used_; }
  void reuse(int64_t mark) { used_ = mark; }
  // No launch will touch the matrices so far.
  void drop_matrices() { used_ = workspace_bytes = 0; }

  void kernel(const std::string& name, const LaunchShape& shape, const void* globals);
  void gemm(GemmLayout& layout, const Workload& work);
  void quantize(const Tensor& wide, const Rows& to, Quantizing quantizing);

  // Any aligned address will do for planning.
  static inline char* const anywhere = reinterpret_cast<char*>(1 << 20);

  const Machine& machine;
  int64_t workspace_bytes = 0;
  // Only a dry run fills these.
  std::vector<std::string> kernels;
  std::vector<Config> gemms;

 private:
  char* take(int64_t bytes);

  const Device* device_ = nullptr;
  CUstream stream_ = nullptr;
  char* workspace_ = anywhere;
  int64_t used_ = 0;
};

// A tensor that is not Python's.
Tensor view_of(const void* data, DType type, const Dims& sizes, const Dims& strides);
// Null for a tensor that was not given.
StridedMatrices as_matrix(const Tensor& tensor);
Output output_of(const Tensor& matrix);

}  // namespace pytk
