#pragma once

#include <algorithm>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace mlctl {

// Admits a burst of calls at once, and after that so many a second. Thread-safe.
class RateLimit {
 public:
  RateLimit(double per_second, double burst)
      : interval_(absl::Seconds(1 / per_second)), allowance_(interval_ * burst) {}

  bool Admit(absl::Duration now) {
    const absl::MutexLock lock(mutex_);
    const absl::Duration paid_until = std::max(paid_until_, now) + interval_;
    if (paid_until > now + allowance_) return false;
    paid_until_ = paid_until;
    return true;
  }

 private:
  const absl::Duration interval_;
  const absl::Duration allowance_;
  absl::Mutex mutex_;
  // When the calls so far would have been through, at the steady rate.
  absl::Duration paid_until_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mlctl
