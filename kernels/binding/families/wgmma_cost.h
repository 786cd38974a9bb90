#pragma once

#include "binding/planner/family.h"

namespace pytk {

// tools/fit_cost_model.py fits these to tools/timings/fit.jsonl. It aims at the right ranking, so a constant
// alone is no measurement. Times are in cycles unless named otherwise, and a row is 128 bytes.
struct CostConstants {
  // The launch
  double start_us = 1.42;
  double multicast_start_us = 0.386;  // the cluster meets before its first load and after its last
  double per_sharer_us = 0.052;       // a larger cluster waits longer for its SMs to fall free together
  double early_start_us = 0.696;      // gained by blocks that find room while the previous kernel runs

  // The clock
  double cycles_per_us = 2320;
  double throttling = 0.443;  // it drops as more of the card's tensor cores are busy

  // One slab on one SM
  double per_shared_row = 0.0196;    // written to or read from shared memory
  double per_stage = 450;            // a warpgroup's waits between stages
  double per_scaled_col = 2.79;      // in a swapped tile, each column has its own scale along K
  double per_read_scale_col = 1.57;  // in the others, helper warps that read scales delay the promotion
  double per_decoded_row = 3.63;
  double per_gathered_row = 1.12;  // more, where threads must first gather its codes into wgmma's order
  double decoding_latency = 212;
  double load_latency = 2160;

  // Memory
  double l2_bytes_per_cycle = 7460;
  double rereading = 0.797;         // what several clusters read must reach both halves of L2
  double group_rereading = 0.686;   // the same in a grouped GEMM, whose number of readers is a guess
  double short_reads = 0.0462;      // device memory is slower when a stage takes only 128 bytes of each row
  double short_coded_reads = 1.79;  // and far slower with the 32 bytes that a row of codes has in a slab
  double exposed_output = 0.0873;   // the rest waits in L2 until the call is over
  double imbalance = 0.333;  // SMs that are left with more work than the rest cannot keep it busy alone
  double shared_sm = 0.035;  // two blocks on an SM end at different times

  // A tile's end
  double between_tiles = 2830;
  double kittens_driver = 911;  // it makes its warpgroups meet around the epilogue
  double per_output = 0.167;
  double per_swapped_output = 0.0766;  // more, since it is transposed as it is stored
  double per_ragged_col = 37;          // a group's last rows are stored by threads, and not by TMA
  double cluster_meeting = 631;        // for split-K
  double per_split_output = 0.173;
  double per_split_block = 147;

  // Stream-K
  double stream_start = 430;
  double coded_stream_start = 3880;  // more, where codes are not prepacked; the cause is not known
  double per_partial = 662;          // an owner reads its partial sums one after another
  double per_added_output = 0.0767;
  double per_spare_turn = 2800;  // a spare sends partial sums after each of its short ranges
  double per_sent_output = 0.13;
  double spares_delay = 0.0318;  // spares share less of their inputs in L2
};

// The time that a config of the wgmma family would take.
double predict_microseconds(const Config& config, const Machine& machine, const CostConstants& c = {});

}  // namespace pytk
