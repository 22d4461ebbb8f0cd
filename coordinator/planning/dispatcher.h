// Cuts a round into tasks, and decides which executor runs which, and when to ask a second one.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/planning/membership.h"

namespace mlctl {

// A state machine with no I/O or clock: each call is told the time. Nothing that it decides changes a
// result, since any cut into aligned subtrees gives the same sums. An executor has one attempt at a
// time, and keeps it into later rounds until it answers or is removed. Not thread-safe.
class Dispatcher {
 public:
  // Consecutive micro-batches of one of the round's steps. A step's tasks are in order and, but for the
  // last, of one width.
  struct Task {
    int step;
    int first;
    int micro_batches;
  };

  struct Attempt {
    ExecutorId executor;
    int task;
  };

  void Add(ExecutorId executor) { executors_[executor] = {}; }
  // Returns the task that it leaves to be done again, if any.
  std::optional<int> Remove(ExecutorId executor);

  // Starts a round, whose steps have this many micro-batches each. What is left of the last is dropped.
  void Begin(std::span<const int> micro_batches, bool validation);
  const std::vector<Task>& tasks() const { return tasks_; }

  // The attempts to start now: tasks that nobody has, then those of stragglers.
  std::vector<Attempt> Dispatch(absl::Duration now);

  // The task of this round that the executor is running, if any.
  std::optional<int> TaskOf(ExecutorId executor) const;

  // Ends the executor's attempt. Returns its task if the round still needed that answer.
  std::optional<int> Answer(ExecutorId executor, absl::Duration now);
  bool done() const { return unanswered_ == 0; }

  // Executors so far past their usual time that they are taken to hang.
  std::vector<ExecutorId> Hung(absl::Duration now) const;

  // When `Dispatch` or `Hung` may next have something new to say, if no event comes first.
  absl::Duration NextDeadline() const;

 private:
  struct Executor {
    // Time for one micro-batch, smoothed. Zero until it has answered.
    absl::Duration pace;
    // When the pace stops counting against it, so that a slow spell does not keep it from work for good.
    absl::Duration doubted_at;
    bool busy = false;
    absl::Duration started;
    int micro_batches = 0;
    bool validating = false;
    // Absent where the attempt is from an earlier round.
    std::optional<int> task;
  };

  struct Progress {
    bool answered = false;
    int attempts = 0;
    absl::Duration last_started;
  };

  // An executor that is free, and the pace that it has or is assumed to have.
  struct Idle {
    absl::Duration pace;
    ExecutorId executor;
    auto operator<=>(const Idle&) const = default;
  };

  // Zero where none is known.
  absl::Duration BestPace() const;
  void Measure(Executor& executor);
  // Fastest first.
  std::vector<Idle> IdleExecutors() const;
  int ChooseWidth(std::span<const int> micro_batches) const;
  // The unanswered task that is due a second attempt soonest, from an executor of this pace, and when.
  std::pair<absl::Duration, int> NextStraggler(absl::Duration pace) const;
  absl::Duration HangsAt(const Executor& executor) const;

  std::map<ExecutorId, Executor> executors_;
  std::vector<Task> tasks_;
  std::vector<Progress> progress_;
  std::deque<int> waiting_;
  // The last that was measured. It stands in for that of a new executor, which may meet a task that hangs.
  absl::Duration last_pace_;
  // As of the last call that was told.
  absl::Duration now_;
  int unanswered_ = 0;
  bool validation_ = false;
};

}  // namespace mlctl
