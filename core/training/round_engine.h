// The decisions of a round, for both strategies: data-parallel training is a window of one.
//
// With t steps committed, a round takes the gradients of steps t … t+n-1 at the guesses x[0] … x[n-1],
// where x[0] is the committed weights. Rolling the optimizer out over them gives y[1] … y[n]. The rule
// accepts k steps by how far each y[i] is from its guess x[i], and y[k] … y[n] are the next guesses.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "mlctl/v1/job.pb.h"

namespace mlctl {

// The most steps of one round.
int WindowOf(const v1::JobSpec& spec, const v1::Package& package);

// What a step's tasks returned, but for the tensors.
struct StepResult {
  // Means over the whole batch.
  double loss = 0;
  std::vector<double> metrics = {};
  double count = 0;
  // Of Σ count × gradient.
  double squared_norm = 0;
  // What the model raised, if it did.
  std::string error = {};
};

// What a shard needs to take one optimizer step.
struct Update {
  int64_t step;
  double lr;
  // Turns Σ count × gradient into the mean gradient, clipped.
  double scale;
  // Before clipping.
  double gradient_norm;
};

// Sees scalars only: no tensor, I/O or clock. All its state is in `progress`, which a checkpoint saves.
// Not thread-safe.
class RoundEngine {
 public:
  // `spec` is resolved. Both it and `progress` must outlive the engine.
  RoundEngine(const v1::JobSpec& spec, int window, int64_t trained_elements, v1::Progress& progress);

  // How many steps the next round evaluates. Zero once the job is done.
  int StepsToPlan() const;

  // The updates to roll out. They end before the first result that is not finite, which at a guess says
  // nothing of the job. At the committed weights it does, and is the error.
  absl::StatusOr<std::vector<Update>> Updates(std::span<const StepResult> results) const;

  bool needs_rollout() const { return window_ > 1; }

  // Counts the round, and returns how many of its steps to commit. `squared_distances[i]` is
  // ‖y[i+1] − x[i+1]‖², and there are none with no rollout.
  int Decide(std::span<const double> squared_distances);

 private:
  const v1::JobSpec& spec_;
  int window_;
  int64_t trained_elements_;
  v1::Progress& progress_;
};

}  // namespace mlctl
