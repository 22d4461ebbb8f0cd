// What can be said of a job from its spec alone.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "mlctl/v1/spec.pb.h"

namespace mlctl {

inline constexpr size_t kMaxJobNameBytes = 128;

struct SpecFault {
  // A dotted path, which starts the sentence that `text` ends.
  std::string field;
  std::string text;

  absl::Status ToStatus() const { return absl::InvalidArgumentError(field + " " + text); }
};

// The first thing that is missing, out of range or at odds with another.
std::optional<SpecFault> CheckSpec(const v1::JobSpec& spec);

// A field that is not read, because of the value of another. Both are dotted paths.
struct UnreadField {
  std::string path;
  std::string cause;
  std::string value;
};

// Those that the chosen optimizer, schedule, strategy and rule do not read.
std::vector<UnreadField> UnreadFields(const v1::JobSpec& spec);

// Of dotted paths that name fields.
bool HasField(const v1::JobSpec& spec, const std::string& path);
void ClearField(v1::JobSpec& spec, const std::string& path);

// Pairs of fields of which a job gives one.
std::vector<std::pair<std::string, std::string>> Alternatives();

}  // namespace mlctl
