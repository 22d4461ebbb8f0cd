#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>

#include "core/os/file.h"

namespace mlctl {

// Receives a job's result. It writes these four files and no other, whatever a server sends, and none of
// them until all have come. Not thread-safe.
class ResultFolder {
 public:
  // The summary is last, so a folder that has it has the rest.
  static constexpr std::array<std::string_view, 4> kFiles = {"model.safetensors", "job.yaml", "metrics.jsonl",
                                                             "summary.json"};

  explicit ResultFolder(Path path) : path_(std::move(path)) {}

  // Fails if writing would replace a file that is not from an earlier result of the job with this id.
  absl::Status CheckFreeFor(const std::string& id) const;

  absl::Status Append(const std::string& file, std::string_view bytes);
  absl::Status Commit();

  absl::Status Clear() const;

  // The steps of the result that the folder holds.
  int64_t Steps() const;

 private:
  Path path_;
  std::map<std::string, AtomicFile, std::less<>> files_;
};

}  // namespace mlctl
