#pragma once

#include "binding/planner/family.h"

namespace pytk {

// Fitted to tools/sweep_configs.py's timings of layer shapes on an H100 and an H200, by
// tools/fit_cost_model.py. The fit aims at the right ranking, so a constant alone is no measurement. Times
// are in cycles unless named otherwise; a row is 128 bytes and a column is one of the accumulator's.
struct CostConstants {
  double start_us = 1.35;
  double pair_us = 0.311;
  double per_sharer_us = 0.0897;
  double lockstep = 0.00617;
  double early_start_us = 0.629;
  double crowding = 0.115;
  double pair_crowding = 0.267;
  double skipping = 1;
  double per_read_row = 1.17;
  double per_loaded_row = 0.625;
  double per_fetched_row = 1.93;
  double per_fresh_row = 4.37;
  double per_stage = 249;
  double per_promoted_col = 0.3;
  double per_scaled_col = 1.65;
  double per_copied_col = 1.06;
  double per_swapped_scaled_col = 2.44;
  double per_decoded_row = 4.8;
  double per_decoded_col = 8.53;
  double decoding_latency = 246;
  double load_latency = 1850;
  double shared_latency = 0.137;
  double per_store_round = 903;
  double per_tile = 1800;
  double per_output = 0.158;
  double per_swapped_output = 0.0566;
  double per_split = 526;
  double per_split_col = 4.7;
  double per_split_output = 0.0661;
  double exposed_finish = 0.672;
  double l2_megabytes_per_us = 99.9;
  double memory_efficiency = 1.14;
  double unevenness = 0.346;
  double rereading = 0.548;
  double exposed_output = 0.0688;
  double throttling = 0.312;
  double cycles_per_us = 2770;
};

// The time that a config of the wgmma family would take.
double predict_microseconds(const Config& config, const Machine& machine, const CostConstants& c = {});

}  // namespace pytk
