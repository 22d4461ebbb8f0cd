#include "client/display/text.h"

#include <algorithm>
#include <format>

#include "re2/re2.h"

namespace mlctl {
namespace {

// Near enough to the width on a terminal.
size_t CodePoints(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

std::string Printable(std::string_view text) {
  static const RE2 kControl(R"([^\P{Cc}\n\t])");
  std::string printable(text);
  RE2::GlobalReplace(&printable, kControl, "?");
  return printable;
}

std::string FormatLength(absl::Duration length) {
  const int64_t seconds = absl::ToInt64Seconds(absl::Ceil(length, absl::Seconds(1)));
  if (seconds < 60) return std::format("{}s", seconds);
  if (seconds < 3600) return std::format("{}m {:02}s", seconds / 60, seconds % 60);
  return std::format("{}h {:02}m", seconds / 3600, seconds / 60 % 60);
}

std::string FormatBytes(int64_t bytes) {
  auto size = static_cast<double>(bytes);
  for (const char* unit : {"B", "kB", "MB", "GB"}) {
    if (size < 999.5) return std::format("{:.3g} {}", size, unit);
    size /= 1000;
  }
  return std::format("{:.1f} TB", size);
}

std::string FormatMoment(absl::Time time) {
  static const absl::TimeZone kZone = absl::LocalTimeZone();
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", time, kZone);
}

std::string FormatTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], CodePoints(row[i]));
  }
  std::string table;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) table.append(row[i]).append(widths[i] - CodePoints(row[i]) + 2, ' ');
    table.erase(table.find_last_not_of(' ') + 1);
    table += '\n';
  }
  return Printable(table);
}

}  // namespace mlctl
