#pragma once

#include "layout.h"
#include "planner.h"

namespace pytk {

// The kernel's argument: tensor maps cut to the config's boxes, the schedule and the epilogue's operands.
GemmGlobals build_globals(const GemmLayout& layout, const Config& config);
Nvfp4GemmGlobals build_nvfp4_globals(const GemmLayout& layout, const Config& config);

}  // namespace pytk
