// Exceptions that reach Python as TypeError, ValueError and RuntimeError.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

namespace pytk {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string joined;
  const auto append = [&](const auto& part) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(part)>>) {
      joined += std::to_string(part);
    } else {
      joined += part;
    }
  };
  (append(parts), ...);
  return joined;
}

struct TypeError : std::logic_error {
  using std::logic_error::logic_error;
};
using ValueError = std::invalid_argument;
using RuntimeError = std::runtime_error;

// A Python exception is already set.
struct PythonError {};

template <class Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

}  // namespace pytk
