#include "coordinator/planning/dispatcher.h"

#include <algorithm>
#include <bit>
#include <queue>
#include <ranges>

namespace mlctl {
namespace {

// Keeps a result's scalars well within one message.
constexpr int kMaxWidth = 1024;
// A validation task returns no tensor, so small ones cost little and share out well.
constexpr int kValidationWidth = 4;
// Each task's gradient is held, and read, until the step is taken.
constexpr int kMaxTasksPerExecutor = 4;
// So a round is cut finer only where that shortens it by more than this.
constexpr double kWorthCutting = 0.9;

// An attempt is late after this many times what another executor would need, and a margin for jitter.
constexpr int kLateFactor = 2;
constexpr absl::Duration kLateMargin = absl::Milliseconds(100);
constexpr absl::Duration kLateWithNoPace = absl::Seconds(1);

constexpr int kHungFactor = 50;
constexpr absl::Duration kHungMargin = absl::Minutes(1);

constexpr double kPaceSmoothing = 0.25;
// One attempt that is further than this from the pace is a hiccup if slower, and a warm cache if faster.
constexpr int kOutlierFactor = 2;
// An executor that has sat out this many times what trying it could cost is tried again.
constexpr int kDoubtFactor = 30;

absl::Duration Patience(absl::Duration pace, int micro_batches) {
  return pace > absl::ZeroDuration() ? (pace * micro_batches * kLateFactor) + kLateMargin : kLateWithNoPace;
}

std::vector<Dispatcher::Task> Cut(std::span<const int> micro_batches, int width) {
  std::vector<Dispatcher::Task> tasks;
  for (int step = 0; step < std::ssize(micro_batches); ++step) {
    for (int first = 0; first < micro_batches[step]; first += width) {
      tasks.push_back({.step = step, .first = first, .micro_batches = std::min(width, micro_batches[step] - first)});
    }
  }
  return tasks;
}

}  // namespace

std::optional<int> Dispatcher::Remove(ExecutorId executor) {
  const auto removed = executors_.extract(executor);
  const std::optional<int> task = removed ? removed.mapped().task : std::nullopt;
  if (!task || progress_[*task].answered) return std::nullopt;
  if (--progress_[*task].attempts == 0) waiting_.push_front(*task);
  return task;
}

absl::Duration Dispatcher::BestPace() const {
  absl::Duration best;
  for (const Executor& executor : std::views::values(executors_)) {
    if (executor.pace > absl::ZeroDuration() && (best == absl::ZeroDuration() || executor.pace < best)) {
      best = executor.pace;
    }
  }
  return best;
}

std::vector<Dispatcher::Idle> Dispatcher::IdleExecutors() const {
  const absl::Duration best = BestPace();
  std::vector<Idle> idle;
  for (const auto& [id, executor] : executors_) {
    if (!executor.busy) idle.push_back({.pace = now_ < executor.doubted_at ? executor.pace : best, .executor = id});
  }
  std::ranges::sort(idle);
  return idle;
}

// Plays the round out at each width, with every task going to the executor that would finish it first.
int Dispatcher::ChooseWidth(std::span<const int> micro_batches) const {
  const int most = std::ranges::max(micro_batches);
  int chosen = std::min(kMaxWidth, static_cast<int>(std::bit_ceil(static_cast<unsigned>(most))));
  const std::vector<Idle> idle = IdleExecutors();
  if (idle.size() < 2) return chosen;
  absl::Duration shortest = absl::InfiniteDuration();
  for (int width = chosen; width >= 1; width /= 2) {
    const std::vector<Task> tasks = Cut(micro_batches, width);
    if (tasks.size() > kMaxTasksPerExecutor * idle.size()) break;
    // When each executor would finish one more task of full width, and its pace.
    using Finish = std::pair<absl::Duration, absl::Duration>;
    std::priority_queue<Finish, std::vector<Finish>, std::greater<>> next;
    for (const Idle& executor : idle) {
      const absl::Duration pace = std::max(executor.pace, absl::Nanoseconds(1));
      next.emplace(pace * width, pace);
    }
    absl::Duration length;
    for (const Task& task : tasks) {
      const auto [finish, pace] = next.top();
      next.pop();
      length = std::max(length, finish - (pace * (width - task.micro_batches)));
      next.emplace(finish + (pace * task.micro_batches), pace);
    }
    if (length < shortest * kWorthCutting) {
      shortest = length;
      chosen = width;
    }
  }
  return chosen;
}

void Dispatcher::Begin(std::span<const int> micro_batches, bool validation) {
  validation_ = validation;
  tasks_ = Cut(micro_batches, validation ? kValidationWidth : ChooseWidth(micro_batches));
  unanswered_ = static_cast<int>(tasks_.size());
  progress_.assign(unanswered_, {});
  const auto all = std::views::iota(0, unanswered_);
  waiting_.assign(all.begin(), all.end());
  for (Executor& executor : std::views::values(executors_)) executor.task.reset();
}

std::pair<absl::Duration, int> Dispatcher::NextStraggler(absl::Duration pace) const {
  std::pair<absl::Duration, int> soonest = {absl::InfiniteDuration(), 0};
  for (const Executor& executor : std::views::values(executors_)) {
    if (!executor.task || progress_[*executor.task].answered) continue;
    const Progress& progress = progress_[*executor.task];
    const absl::Duration patience = Patience(pace, executor.micro_batches);
    // Where several attempts are all late, the task is more likely slow than they are.
    soonest =
        std::min(soonest, {progress.last_started + (patience * progress.attempts * progress.attempts), *executor.task});
  }
  return soonest;
}

std::vector<Dispatcher::Attempt> Dispatcher::Dispatch(absl::Duration now) {
  now_ = now;
  std::vector<Attempt> attempts;
  for (const auto& [pace, id] : IdleExecutors()) {
    int task = 0;
    if (!waiting_.empty()) {
      task = waiting_.front();
      waiting_.pop_front();
    } else if (const auto [due, late] = NextStraggler(pace); due <= now) {
      task = late;
    } else {
      break;
    }
    Executor& executor = executors_[id];
    executor = {.pace = executor.pace,
                .doubted_at = executor.doubted_at,
                .busy = true,
                .started = now,
                .micro_batches = tasks_[task].micro_batches,
                .validating = validation_,
                .task = task};
    ++progress_[task].attempts;
    progress_[task].last_started = now;
    attempts.push_back({.executor = id, .task = task});
  }
  return attempts;
}

std::optional<int> Dispatcher::TaskOf(ExecutorId executor) const {
  const auto found = executors_.find(executor);
  return found == executors_.end() ? std::nullopt : found->second.task;
}

void Dispatcher::Measure(Executor& executor) {
  const absl::Duration sample = (now_ - executor.started) / executor.micro_batches;
  absl::Duration& pace = executor.pace;
  if (pace == absl::ZeroDuration() || sample * kOutlierFactor < pace) {
    pace = sample;
  } else {
    pace += (std::min(sample, pace * kOutlierFactor) - pace) * kPaceSmoothing;
  }
  last_pace_ = pace;
  const absl::Duration cost = std::min(pace * executor.micro_batches, Patience(BestPace(), executor.micro_batches));
  executor.doubted_at = now_ + (cost * kDoubtFactor);
}

std::optional<int> Dispatcher::Answer(ExecutorId executor, absl::Duration now) {
  const auto found = executors_.find(executor);
  if (found == executors_.end() || !std::exchange(found->second.busy, false)) return std::nullopt;
  Executor& state = found->second;
  now_ = now;
  if (!state.validating) Measure(state);
  const std::optional<int> task = std::exchange(state.task, std::nullopt);
  if (!task || std::exchange(progress_[*task].answered, true)) return std::nullopt;
  --unanswered_;
  return task;
}

absl::Duration Dispatcher::HangsAt(const Executor& executor) const {
  const absl::Duration pace = executor.pace > absl::ZeroDuration() ? executor.pace : last_pace_;
  if (!executor.busy || pace == absl::ZeroDuration()) return absl::InfiniteDuration();
  return executor.started + (pace * executor.micro_batches * kHungFactor) + kHungMargin;
}

std::vector<ExecutorId> Dispatcher::Hung(absl::Duration now) const {
  std::vector<ExecutorId> hung;
  for (const auto& [id, executor] : executors_) {
    if (HangsAt(executor) <= now) hung.push_back(id);
  }
  return hung;
}

absl::Duration Dispatcher::NextDeadline() const {
  const std::vector<Idle> idle = IdleExecutors();
  absl::Duration deadline = idle.empty() ? absl::InfiniteDuration() : NextStraggler(idle[0].pace).first;
  for (const Executor& executor : std::views::values(executors_)) deadline = std::min(deadline, HangsAt(executor));
  return deadline;
}

}  // namespace mlctl
