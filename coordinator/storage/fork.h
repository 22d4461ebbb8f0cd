#pragma once

#include "coordinator/storage/state_folder.h"

namespace mlctl {

// Gives a new job its first checkpoint and its metrics so far, from another job's checkpoint. The two
// must have the same tensors and the same kind of optimizer. Sets the child's progress.
absl::Status Fork(const StateFolder& state, const JobRecord& parent, const Checkpoint& from, JobRecord& child);

}  // namespace mlctl
