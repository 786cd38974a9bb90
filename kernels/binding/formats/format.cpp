#include "binding/formats/format.h"

#include "binding/errors.h"

namespace pytk {
namespace {

std::vector<const Format*>& formats() {
  static std::vector<const Format*> all;
  return all;
}

}  // namespace

Format::Format(const FormatFacts& facts) : FormatFacts(facts) { formats().push_back(this); }

const Format& Format::named(std::string_view name) {
  for (const Format* format : formats()) {
    if (format->name.text == name) return *format;
  }
  fail<ValueError>("pytk has no format named ", name);
}

}  // namespace pytk
