// The files of a result folder, made from a checkpoint.
#pragma once

#include <string_view>

#include "coordinator/storage/state_folder.h"

namespace mlctl {

// Takes each file's bytes in pieces, and at least one piece of each.
using ResultSink = absl::FunctionRef<absl::Status(std::string_view file, std::string_view bytes)>;

absl::Status WriteResult(const StateFolder& state, const JobRecord& record, const Checkpoint& checkpoint,
                         ResultSink sink);

}  // namespace mlctl
