// The checks that only NVFP4 calls have. check_gemm runs them in this order.
#pragma once

#include "problem.h"

namespace pytk {

void check_nvfp4_types(const GemmCall& call);
void read_nvfp4_sizes(const GemmCall& call, Problem& problem);
void read_block_scales(const GemmCall& call, Problem& problem);

// Of one matrix's scales in the blocked layout.
int64_t blocked_bytes(int64_t rows, int64_t k);

}  // namespace pytk
