// Reads YAML into a protobuf message, by the message's own schema.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace mlctl {

inline constexpr int64_t kMaxYamlBytes = 1 << 20;

// Where each field was given, by its dotted path: "optimizer.lr" → "job.yaml:7".
using Origins = std::map<std::string, std::string>;

// Errors start with `file` and the line.
absl::Status ReadYaml(const std::string& text, std::string_view file, google::protobuf::Message& message,
                      Origins& origins);

// Applies "optimizer.lr=3e-4". The value is YAML, and replaces what the field held. `null` clears it.
absl::Status ApplyOverride(std::string_view assignment, google::protobuf::Message& message, Origins& origins);

}  // namespace mlctl
