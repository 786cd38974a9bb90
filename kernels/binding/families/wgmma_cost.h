#pragma once

#include "binding/planner/family.h"

namespace pytk {

// tools/fit_cost_model.py fits these to tools/timings/fit.jsonl. It aims at the right ranking, so a constant
// alone is no measurement. Times are in cycles unless named otherwise, and a row is 128 bytes.
struct CostConstants {
  // The launch
  double start_us = 1.52;
  double multicast_start_us = 0.353;  // the cluster meets before its first load and after its last
  double per_sharer_us = 0.131;       // a larger cluster waits longer for its SMs to fall free together
  double early_start_us = 0.461;      // gained by blocks that find room while the previous kernel runs

  // The clock
  double cycles_per_us = 2070;
  double throttling = 0.259;  // it drops as more of the card's tensor cores are busy

  // One slab on one SM
  double per_shared_row = 0.0196;    // written to or read from shared memory
  double per_stage = 425;            // a warpgroup's waits between stages
  double per_scaled_col = 2.38;      // in a swapped tile, each column has its own scale along K
  double per_read_scale_col = 1.13;  // in the others, helper warps that read scales delay the promotion
  double per_decoded_row = 2.77;
  double per_gathered_row = 1.45;  // more, where threads must first gather its codes into wgmma's order
  double decoding_exposes = 0.44;  // this share of its wgmma, which no decoding overlaps
  double decoding_latency = 166;
  double per_fetched_row = 1.5;  // on the SM's link to L2
  double load_latency = 1300;

  // Memory
  double l2_bytes_per_cycle = 7900;
  double multicast_reads = 0.147;   // L2 takes longer over a row that it sends to several SMs
  double split_reads = 0.401;       // a cluster that splits K fetches more slowly; the cause is not known
  double rereading = 0.63;          // what several clusters read must reach both halves of L2
  double group_rereading = 0.64;    // the same in a grouped GEMM, whose number of readers is a guess
  double short_reads = 0.0584;      // device memory is slower when a stage takes only 128 bytes of each row
  double short_coded_reads = 3.48;  // and far slower with the 32 bytes that a row of codes has in a slab
  double exposed_output = 0.605;    // the rest waits in L2 until the call is over
  double exposed_partials = 0.252;  // stream-K's partial sums compete with the inputs
  double imbalance = 0.359;   // SMs that are left with more work than the rest cannot keep it busy alone
  double shared_sm = 0.0346;  // two blocks on an SM end at different times

  // A tile's end
  double between_tiles = 2300;
  double kittens_driver = 242;  // it makes its warpgroups meet around the epilogue
  double per_output = 0.0889;
  double per_swapped_output = 0.0598;  // more, since it is transposed as it is stored
  double per_ragged_col = 49.6;        // a group's last rows are stored by threads, and not by TMA
  double cluster_meeting = 396;        // for split-K
  double per_split_output = 0.207;
  double per_split_block = 181;

  // Stream-K
  double stream_start = 894;
  double coded_stream_start = 2820;  // more, where codes are not prepacked; the cause is not known
  double per_partial = 695;          // an owner reads its partial sums one after another
  double per_added_output = 0.0561;
  double per_spare_turn = 2500;  // a spare sends partial sums after each of its short ranges
  double per_sent_output = 0.123;
  double spares_delay = 0.0243;  // spares share less of their inputs in L2
};

// The time that a config of the wgmma family would take.
double predict_microseconds(const Config& config, const Machine& machine, const CostConstants& c = {});

}  // namespace pytk
