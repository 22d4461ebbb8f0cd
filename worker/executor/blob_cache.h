#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "core/os/file.h"
#include "mlctl/v1/worker_service.pb.h"

namespace mlctl {

// Where a blob can be read on this machine: in the coordinator's own folder if that is in sight, else in
// the worker's cache, which one executor fills for all.
absl::StatusOr<Path> FetchBlob(const v1::ExecutorSetup& setup, const std::string& blob);

}  // namespace mlctl
