#include "core/os/program.h"

#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <exception>
#include <iostream>
#include <tuple>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"

namespace mlctl {

std::string_view Version() { return MLCTL_VERSION; }

void SetUpService() {
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  std::ignore = std::signal(SIGXFSZ, SIG_IGN);
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

void KeepFreedMemory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
}

int RunProgram(std::string_view name, absl::FunctionRef<absl::Status()> body) {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::Status status;
  try {
    status = body();
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (status.ok()) return 0;
  std::cerr << name << ": " << status.message() << '\n';
  return 1;
}

}  // namespace mlctl
