#pragma once

#include <optional>

#include "binding/planner/family.h"

namespace pytk {

// The config with its last wave shared among `room` clusters. Nothing, where it may not be or cannot gain.
std::optional<Config> with_stream_k(Config config, const Machine& machine, int patches, int room);

// A value that no memory is likely to hold, and that differs from launch to launch.
uint64_t next_stream_k_token();

}  // namespace pytk
