// What the main functions of all the programs share.
#pragma once

#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace mlctl {

// The release, which a coordinator and its workers must share.
std::string_view Version();

// Sends the log to standard error, lifts the soft limit on open files, and makes a write that fails an
// error and not a signal.
void SetUpService();

// Keeps freed memory in the process. A step frees and allocates the same large tensors again and
// again, and by default glibc would map each afresh and fault every page in.
void KeepFreedMemory();

// Runs `body`, and returns an exit code. An error goes to standard error as one message.
int RunProgram(std::string_view name, absl::FunctionRef<absl::Status()> body);

}  // namespace mlctl
