// Places where a test may change a kernel: to plant a fault that the other tests must catch, or to suit a
// sanitizer. A test's own build defines PYTK_TEST_HOOK as one hook's name. In any other, no hook is on.
#pragma once

#include <string_view>

#ifndef PYTK_TEST_HOOK
#define PYTK_TEST_HOOK ""
#endif

// A constant: 1 if this hook is on, else 0.
#define PYTK_HOOKED(name) std::integral_constant<int, std::string_view(#name) == PYTK_TEST_HOOK>::value
