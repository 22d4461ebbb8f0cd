// The central home of a job's shards: all of them in one process, a thread each.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/files/package.h"
#include "core/training/layout.h"
#include "core/training/round_engine.h"
#include "core/transport/segment.h"

namespace mlctl {

// The outputs of one step's tasks, in order. They are subtrees of one width.
using StepOutputs = std::vector<std::shared_ptr<Segment>>;

// Holds a job's weights, buffers, optimizer state and guesses, and runs each phase of a round on all
// the shards. The weights lie in the very segments that executors read. Not thread-safe.
class ParameterServer {
 public:
  // Starts from the package's weights. There are fewer than `shards` only where there are fewer tiles.
  static absl::StatusOr<ParameterServer> Create(std::shared_ptr<const Package> package,
                                                const v1::OptimizerSpec& optimizer, int window, int shards);
  ParameterServer(ParameterServer&&) noexcept;
  ~ParameterServer();

  // The snapshot x[index]. That at 0 is the committed one.
  const std::shared_ptr<Segment>& guess(int index) const;

  // Leaves each step's sum in its first output, and returns the squared norms.
  std::vector<double> Reduce(std::span<const StepOutputs> steps);

  // For reduced steps. Returns ‖y[i+1] − x[i+1]‖².
  std::vector<double> RollOut(std::span<const StepOutputs> steps, std::span<const Update> updates);

  // Takes reduced steps for good, buffers too. A round may commit its steps a few at a time.
  void Commit(std::span<const StepOutputs> steps, std::span<const Update> updates);

  // Ends a round that was rolled out.
  void ShiftGuesses(int accepted, int rolled_out);

  // All the state, under a checkpoint's names. The views last as long as the server.
  std::vector<TensorView> State() const;
  absl::Status Restore(const SafetensorsFile& checkpoint);

 private:
  struct Impl;
  explicit ParameterServer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

// Keeps LibTorch from starting threads of its own, which would spin on the executors' cores.
void LeaveThreadsToShards();

}  // namespace mlctl
