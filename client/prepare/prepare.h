// From a job file to all that a coordinator needs: data packed, the model exported, and the two checked
// against each other.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "client/prepare/columns.h"
#include "core/files/package.h"
#include "core/spec/job_file.h"
#include "mlctl/v1/job.pb.h"

namespace mlctl {

struct PreparedJob {
  // Resolved, but for what the cluster decides.
  v1::JobDefinition definition;
  std::shared_ptr<const Package> package;
  BlobPaths paths;
  // The user's own Python files that went into it.
  std::set<std::string> sources;
};

class Exporter;

absl::StatusOr<PreparedJob> Prepare(const JobFile& file, Exporter& exporter);
absl::StatusOr<PreparedJob> Prepare(const JobFile& file);

}  // namespace mlctl
