// Keeps a crew at work on all that a round engine can have evaluated.
#pragma once

#include <deque>

#include "coordinator/running/crew.h"
#include "core/training/batches.h"
#include "core/training/parameter_server.h"
#include "core/training/round_engine.h"

namespace mlctl {

// All that it is given must outlive it. Not thread-safe.
class Pipeline {
 public:
  struct Gradient {
    int64_t step;
    Crew::Answer answer;
  };

  Pipeline(RoundEngine& engine, ParameterServer& server, Crew& crew, const Batches& batches)
      : engine_(engine), server_(server), crew_(crew), batches_(batches) {}

  // Waits for the gradient that the engine takes next.
  absl::StatusOr<Gradient> Take();

  // Makes the guesses that are due. With `send`, each goes out as soon as it is made. All are made even if that
  // fails, since a checkpoint needs them.
  absl::Status Refill(bool send);

 private:
  struct Asked {
    // The evaluation's round and step.
    std::pair<int64_t, int64_t> key;
    Crew::RequestId request;
  };

  // Asks the crew for what the engine has come to want, and drops what it no longer does.
  void Ask();

  RoundEngine& engine_;
  ParameterServer& server_;
  Crew& crew_;
  const Batches& batches_;
  // In the order of the engine's evaluations.
  std::deque<Asked> asked_;
};

}  // namespace mlctl
