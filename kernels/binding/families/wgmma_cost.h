#pragma once

#include "binding/planner/family.h"

namespace pytk {

// tools/fit_cost_model.py fits these to tools/timings/fit.jsonl. It aims at the right ranking, so a constant
// alone is no measurement. Times are in cycles unless named otherwise, and a row is 128 bytes.
struct CostConstants {
  // The launch
  double start_us = 1.5;
  double multicast_start_us = 0.528;  // the cluster meets before its first load and after its last
  double per_sharer_us = 0.0751;      // a larger cluster waits longer for its SMs to fall free together
  double early_start_us = 0.583;      // gained by blocks that find room while the previous kernel runs

  // The clock
  double cycles_per_us = 2260;
  double throttling = 0.358;  // it drops as more of the card's tensor cores are busy

  // One slab on one SM
  double per_shared_row = 0.349;      // written to or read from shared memory
  double per_stage = 277;             // a warpgroup's waits between stages
  double per_scaled_col = 2.95;       // in a swapped tile, each column has its own scale along K
  double per_block_scaled_col = 1.5;  // less, where all rows share w's
  double per_read_scale_col = 0.96;   // in the others, helper warps that read scales delay the promotion
  double per_decoded_row = 3.23;
  double decoding_latency = 253;
  double load_latency = 2720;

  // Memory
  double l2_bytes_per_cycle = 7140;
  double rereading = 0.8;         // what several clusters read must reach both halves of L2
  double short_reads = 0.0499;    // device memory is slower when a stage takes only 128 bytes of each row
  double exposed_output = 0.538;  // the rest waits in L2 until the call is over
  double imbalance = 0.307;       // SMs that are left with more work than the rest cannot keep it busy alone

  // A tile's end
  double between_tiles = 1560;
  double kittens_driver = 660;  // it makes its warpgroups meet around the epilogue
  double per_output = 0.14;
  double per_swapped_output = 0.0931;  // more, since it is transposed as it is stored
  double cluster_meeting = 452;        // for split-K
  double per_split_output = 0.205;
  double per_split_block = 198;
  double per_partial = 1160;  // for stream-K: an owner reads its partial sums one after another
  double workspace_bytes_per_cycle = 2050;
  double spares_delay = 0.0442;  // spares change tiles often and share less of their inputs in L2
};

// The time that a config of the wgmma family would take.
double predict_microseconds(const Config& config, const Machine& machine, const CostConstants& c = {});

}  // namespace pytk
