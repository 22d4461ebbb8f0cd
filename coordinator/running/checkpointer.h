// Saves one run's checkpoints, when they are due, without holding up its steps.
#pragma once

#include <atomic>
#include <functional>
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
  // Views the live tensors as they are now.
  using State = std::function<std::vector<TensorView>()>;

  // The tensors and `metrics` must outlive the checkpointer.
  Checkpointer(v1::CheckpointSpec spec, int64_t steps_per_epoch, JobFolder folder, State state, MetricsLog& metrics,
               JobLog log, int64_t step);

  // Call it after each step that is committed. `wanted` asks for a checkpoint whether or not one is due.
  void SaveIfDue(const v1::Progress& progress, bool wanted);

  // Saves the state as the best so far, without the guesses.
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
  void Start(Writer& writer, v1::Progress progress, CheckpointKind kind);
  absl::Status Write(const v1::Progress& progress, CheckpointKind kind, std::vector<TensorView> tensors);
  void Saved(int64_t step);
  void Report(const absl::Status& status, int64_t step) const;

  const v1::CheckpointSpec spec_;
  const JobFolder folder_;
  const State state_;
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
