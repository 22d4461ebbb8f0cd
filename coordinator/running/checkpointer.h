// Saves one run's checkpoints, when they are due, without holding up its steps.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "coordinator/running/cadence.h"
#include "coordinator/running/state_copy.h"
#include "coordinator/storage/job_folder.h"
#include "coordinator/storage/metrics_log.h"

namespace mlctl {

// Training waits only while the state is copied; another thread writes the copy. A checkpoint that
// cannot be written is logged, and training goes on. Not thread-safe.
class Checkpointer {
 public:
  // `state` views the live tensors. They and `metrics` must outlive the checkpointer.
  Checkpointer(v1::CheckpointSpec spec, int64_t steps_per_epoch, JobFolder folder, std::vector<TensorView> state,
               MetricsLog& metrics, JobLog log, int64_t step);

  // Call it at each round's boundary. `wanted` asks for a checkpoint whether or not one is due.
  void SaveIfDue(const v1::Progress& progress, bool wanted);

  // Saves the state as the best so far. That may be inside a round.
  void SaveBest(const v1::Progress& progress);

  // Returns once this step is on disk. `best` says that it is also the best so far.
  absl::Status SaveLast(const v1::Progress& progress, bool best);

 private:
  // A copy of the state, and the thread that writes it. The future ends first, and waits for that thread.
  struct Writer {
    bool busy() const { return done.valid() && done.wait_for(std::chrono::seconds(0)) != std::future_status::ready; }
    void Wait() const {
      if (done.valid()) done.wait();
    }

    StateCopy copy;
    std::future<void> done;
  };

  CheckpointKind KindAt(int64_t step) const;
  void Start(Writer& writer, const v1::Progress& progress, CheckpointKind kind);
  absl::Status Write(const v1::Progress& progress, CheckpointKind kind, std::vector<TensorView> tensors);
  void Saved(int64_t step);
  void Report(const absl::Status& status, int64_t step) const;

  const v1::CheckpointSpec spec_;
  const JobFolder folder_;
  const std::vector<TensorView> state_;
  MetricsLog& metrics_;
  const JobLog log_;
  Cadence cadence_;
  // The step of the last checkpoint that was started, and of the last that was written.
  int64_t started_step_;
  std::atomic<int64_t> saved_step_;
  Writer periodic_;
  Writer best_;
};

}  // namespace mlctl
