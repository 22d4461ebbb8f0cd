#pragma once

#include <cstdio>
#include <string>

#include "absl/time/time.h"
#include "mlctl/v1/job_service.pb.h"

namespace mlctl {

// Shows a job as it runs. On a terminal one line is redrawn below the job's log; elsewhere there is a
// plain line every few seconds. Not thread-safe.
class ProgressDisplay {
 public:
  // Log lines from before `since` are left out.
  ProgressDisplay(FILE* out, absl::Time since);
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay();

  void Show(const v1::WatchJobResponse& update);

 private:
  std::string Redraw(const v1::Job& job) const;

  FILE* out_;
  absl::Time since_;
  bool terminal_;
  // Whether the cursor is at the end of a line that will be redrawn.
  bool drawn_ = false;
  bool advised_strategy_ = false;
  absl::Duration last_line_at_ = -absl::InfiniteDuration();
  std::string last_line_;
  std::string last_advice_;
};

}  // namespace mlctl
