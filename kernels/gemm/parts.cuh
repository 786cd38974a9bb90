// The GEMM template, and every part that belongs to no weight format.
#pragma once

#include "epilogue/activations.cuh"
#include "epilogue/addend.cuh"
#include "epilogue/elementwise.cuh"
#include "epilogue/scale.cuh"
#include "epilogue/store.cuh"
#include "kernel.cuh"
#include "launch.cuh"
#include "load/tma_loaders.cuh"
#include "mainloop/direct.cuh"
#include "mainloop/promoted.cuh"
#include "mainloop/register_operand.cuh"
#include "mainloop/scale_copier.cuh"
#include "mainloop/scale_readers.cuh"
#include "scheduler/dense.cuh"
#include "scheduler/grouped.cuh"
#include "scheduler/split_k.cuh"
