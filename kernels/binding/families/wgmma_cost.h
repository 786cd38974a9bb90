#pragma once

#include "binding/planner/family.h"

namespace pytk {

// tools/fit_cost_model.py fits these to tools/timings/fit.jsonl. It aims at the right ranking, so a constant
// alone is no measurement. Times are in cycles unless named otherwise, and a row is 128 bytes.
struct CostConstants {
  // The launch
  double start_us = 1.9;
  double multicast_start_us = 0.198;  // the cluster meets before its first load and after its last
  double per_sharer_us = 0.0784;      // a larger cluster waits longer for its SMs to fall free together
  double early_start_us = 0.442;      // gained by blocks that find room while the previous kernel runs
  double per_first_row = 2.15;
  double exposed_stage = 0.711;

  // The clock
  double cycles_per_us = 1990;
  double throttling = 0.174;            // it drops as more of the card's tensor cores are busy
  double promotion_throttling = 0.187;  // and further while the sums are promoted

  // One slab on one SM
  double per_stage = 427;         // a warpgroup's waits between stages
  double per_lone_row = 0.609;    // of both operands, where a block has one warpgroup to multiply
  double per_scaled_col = 2.09;   // in a swapped tile, each column has its own scale along K
  double reading_scales = 0.101;  // helper warps that read scales, where TMA cannot, delay the promotion
  double per_decoded_row = 2.15;
  double per_gathered_row = 1.23;   // more, where threads must first gather its codes into wgmma's order
  double decoding_exposes = 0.519;  // this share of its wgmma, which no decoding overlaps
  double decoding_latency = 140;
  double per_fetched_row = 1.21;  // on the SM's link to L2
  double load_latency = 904;
  double miss_latency = 798;  // more, from device memory

  // Memory
  double l2_bytes_per_cycle = 8480;
  double multicast_reads = 0.195;       // L2 takes longer over a row that it sends to several SMs
  double split_reads = 0.134;           // a cluster that splits K fetches more slowly; the cause is not known
  double ragged_reads = 0.507;          // a grouped GEMM fetches more slowly where its groups are short
  double rereading = 0.537;             // what several clusters read must reach both halves of L2
  double group_rereading = 0.329;       // the same in a grouped GEMM, whose number of readers is a guess
  double per_scattered_row = 0.000244;  // device memory is slower when more rows are being read at once
  double short_coded_reads = 1.68;      // and far slower when a stage takes few bytes of each row of codes
  double exposed_output = 0.695;        // the rest waits in L2 until the call is over
  double exposed_partials = 0.388;      // stream-K's partial sums compete with the inputs
  double imbalance = 0.263;   // SMs that are left with more work than the rest cannot keep it busy alone
  double shared_sm = 0.0189;  // two blocks on an SM end at different times

  // A tile's end
  double between_tiles = 1170;
  double kittens_driver = 299;  // it makes its warpgroups meet around the epilogue
  double per_output = 0.0474;
  double per_swapped_output = 0.0388;    // more, since it is transposed as it is stored
  double per_scaled_output = 0.0191;     // more, with scales along K
  double per_unaligned_output = 0.0203;  // more, where a tile is no whole number of 64-column chunks
  double per_ragged_col = 7.05;          // a group's last rows are stored by threads, and not by TMA
  double cluster_meeting = 509;          // for split-K
  double per_split_output = 0.132;
  double per_split_block = 137;

  // Stream-K
  double stream_start = 823;
  double coded_stream_start = 2240;  // more, where codes are not prepacked; the cause is not known
  double per_partial = 542;          // an owner reads its partial sums one after another
  double per_added_output = 0.0503;
  double per_spare_turn = 2460;  // a spare sends partial sums after each of its short ranges
  double per_sent_output = 0.0984;
  double spares_delay = 0.0288;  // spares share less of their inputs in L2
};

// The time that a config of the wgmma family would take.
double predict_microseconds(const Config& config, const Machine& machine, const CostConstants& c = {});

}  // namespace pytk
