// Values as people read them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"

namespace mlctl {

// Without the control characters by which someone else's text could command a terminal.
std::string Printable(std::string_view text);

// "45s", "3m 20s", "2h 05m".
std::string FormatLength(absl::Duration length);
std::string FormatBytes(int64_t bytes);
// In the local zone.
std::string FormatMoment(absl::Time time);

// Rows of cells, in aligned columns.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows);

}  // namespace mlctl
