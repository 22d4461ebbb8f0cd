// How YAML's plain scalars are read and written. There is one reading for the whole job file.
#pragma once

#include <string>
#include <string_view>

#include "mlctl/v1/spec.pb.h"

namespace mlctl {

// A boolean (true, yes, on and their opposites), an integer (10_000, 0xff), a number (1e-4, .inf), or
// else text.
v1::Value ReadScalar(std::string_view text);

// The shortest text that any YAML reader takes for this floating-point number.
std::string WriteNumber(double number);

// How the job file spells an enum's value: "adamw" for OPTIMIZER_TYPE_ADAMW.
std::string EnumWord(const google::protobuf::EnumValueDescriptor& value);

template <class Enum>
std::string EnumWord(Enum value) {
  const auto* known = google::protobuf::GetEnumDescriptor<Enum>()->FindValueByNumber(value);
  return known != nullptr ? EnumWord(*known) : "unknown";
}

}  // namespace mlctl
