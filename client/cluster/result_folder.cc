#include "client/cluster/result_folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace mlctl {
namespace {

constexpr int64_t kMaxSummaryBytes = 1 << 20;

// Empty where the folder has none.
nlohmann::json SummaryIn(const Path& folder) {
  auto summary = nlohmann::json::parse(ReadFile(folder / ResultFolder::kFiles.back(), kMaxSummaryBytes).value_or(""),
                                       nullptr, /*allow_exceptions=*/false);
  return summary.is_object() ? summary : nlohmann::json::object();
}

}  // namespace

absl::Status ResultFolder::CheckFreeFor(const std::string& id) const {
  if (SummaryIn(path_)["id"] == id) return absl::OkStatus();
  for (const std::string_view file : kFiles) {
    std::error_code ignored;
    if (!std::filesystem::exists(path_ / file, ignored)) continue;
    return absl::AlreadyExistsError(absl::StrCat(
        (path_ / file).string(), " is not from this job; choose another --output, or replace it with --overwrite"));
  }
  return absl::OkStatus();
}

absl::Status ResultFolder::Append(const std::string& file, std::string_view bytes) {
  if (!files_.contains(file)) {
    if (std::ranges::find(kFiles, file) == kFiles.end()) {
      return absl::InvalidArgumentError("the coordinator sent a file that is no part of a result");
    }
    RETURN_IF_ERROR(MakeFolder(path_));
    ASSIGN_OR_RETURN(AtomicFile created, AtomicFile::Create(path_ / file));
    files_.emplace(file, std::move(created));
  }
  return files_.at(file).Append(bytes);
}

absl::Status ResultFolder::Commit() {
  if (files_.size() != kFiles.size()) return absl::DataLossError("the coordinator sent only a part of the result");
  for (const std::string_view file : kFiles) RETURN_IF_ERROR(files_.find(file)->second.Commit());
  return absl::OkStatus();
}

int64_t ResultFolder::Steps() const { return SummaryIn(path_).value("steps", int64_t{0}); }

absl::Status ResultFolder::Clear() const {
  for (const std::string_view file : kFiles) {
    if (std::remove((path_ / file).c_str()) != 0 && errno != ENOENT) return FileError("delete", path_ / file);
  }
  return absl::OkStatus();
}

}  // namespace mlctl
