#include "coordinator/running/crew.h"

#include <algorithm>
#include <ranges>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "core/os/machine.h"

namespace mlctl {
namespace {

// Beyond one for each member, since one fault of a machine can take all its executors at once.
constexpr size_t kSpareCrashes = 3;
constexpr absl::Duration kLongestWait = absl::Hours(1);

}  // namespace

void Crew::Post(News news) {
  {
    const std::scoped_lock lock(mutex_);
    if (interrupted_) return;
    inbox_.push_back(std::move(news));
  }
  arrived_.notify_one();
}

void Crew::Interrupt() {
  const std::scoped_lock lock(mutex_);
  interrupted_ = true;
  inbox_.clear();
  arrived_.notify_one();
}

void Crew::Disband() {
  Interrupt();
  members_.clear();
  outputs_.clear();
}

absl::Status Crew::TakeNews(absl::Duration deadline) {
  std::vector<News> batch;
  {
    std::unique_lock lock(mutex_);
    arrived_.wait_for(lock, absl::ToChronoNanoseconds(std::min(deadline - Uptime(), kLongestWait)),
                      [&] { return interrupted_ || !inbox_.empty(); });
    if (interrupted_) return absl::CancelledError();
    batch.swap(inbox_);
  }
  for (News& news : batch) std::visit([this](auto& item) { Handle(item); }, news);
  if (std::min(crashes_, suspects_) < most_members_ + kSpareCrashes) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat("step ", step_, ": executors failed ", crashes_, " times in a row; the last: ", last_crash_));
}

void Crew::Handle(Joined& news) {
  v1::Frame frame;
  *frame.mutable_job() = job_;
  news.executor->link->Send(std::move(frame));
  members_[news.executor->id] = {.executor = news.executor};
  most_members_ = std::max(most_members_, members_.size());
}

void Crew::Handle(Received& news) {
  const auto found = members_.find(news.executor);
  if (found == members_.end()) return;
  Member& member = found->second;
  if (news.frame.has_ready() && !member.ready) {
    member.ready = true;
    dispatcher_.Add(news.executor);
    log_(absl::StrCat(member.executor->name, " joined, over ",
                      member.executor->link->shares_memory() ? "shared memory" : "the socket"));
  } else if (news.frame.has_result()) {
    Accept(member, *news.frame.mutable_result());
  } else {
    Dismiss(news.executor, news.frame.has_fault() ? news.frame.fault() : "it spoke out of turn");
  }
}

bool Crew::Remove(ExecutorId executor) {
  // Ids rise with time, so any member before this one has been loading for longer.
  const bool outlived =
      members_.begin()->first != executor || std::ranges::any_of(std::views::values(members_), &Member::ready);
  members_.erase(executor);
  const bool had_task = dispatcher_.Remove(executor).has_value();
  if (had_task || !outlived) ++suspects_;
  return had_task;
}

void Crew::Handle(Lost& news) {
  if (!members_.contains(news.executor)) return;
  const std::string name = members_.at(news.executor).executor->name;
  log_(absl::StrCat(name, " left at step ", step_, Remove(news.executor) ? "; its task goes to another" : ""));
}

void Crew::Handle(Crashed& news) {
  ++crashes_;
  if (members_.empty()) ++suspects_;
  last_crash_ = news.cause;
  log_(news.cause);
}

void Crew::Dismiss(ExecutorId executor, std::string_view cause) {
  const Member& member = members_.at(executor);
  member.executor->stop();
  ++crashes_;
  last_crash_ = absl::StrCat(member.executor->name,
                             member.ready ? absl::StrCat(" was stopped at step ", step_) : " could not load the job",
                             ": ", cause);
  if (member.ready || logged_faults_.insert(last_crash_).second) log_(last_crash_);
  Remove(executor);
}

void Crew::Accept(Member& member, v1::TaskResult& result) {
  const ExecutorId id = member.executor->id;
  if (const std::optional<int> task = dispatcher_.TaskOf(id);
      task && result.error().empty() && result.micro_batches_size() != dispatcher_.tasks()[*task].micro_batches) {
    Dismiss(id, "its answer does not fit its task");
    return;
  }
  std::shared_ptr<Segment> output = std::exchange(member.writing, nullptr);
  if (output) member.outputs.push_back(output);
  const std::optional<int> task = dispatcher_.Answer(id, Uptime());
  if (!task) return;
  crashes_ = suspects_ = 0;
  most_members_ = members_.size();
  results_[*task] = std::move(result);
  if (output) std::swap(member.outputs[member.outputs_taken++], member.outputs.back());
  outputs_[*task] = std::move(output);
}

absl::Status Crew::Send(const Dispatcher::Attempt& attempt, std::span<const Request> requests, bool validation) {
  const Dispatcher::Task& planned = dispatcher_.tasks()[attempt.task];
  const Request& request = requests[planned.step];
  Member& member = members_.at(attempt.executor);
  Link& link = *member.executor->link;

  v1::Frame frame;
  v1::Task& task = *frame.mutable_task();
  task.set_step(request.step);
  task.set_first_micro_batch(planned.first);
  task.set_micro_batches(planned.micro_batches);
  task.set_validation(validation);
  task.set_snapshot(request.snapshot->id());
  link.Share(request.snapshot, /*writable=*/false);
  if (std::exchange(member.published[request.snapshot->id()], runs_) != runs_) link.Publish(request.snapshot);
  if (!validation) {
    if (member.outputs.size() > member.outputs_taken) {
      member.writing = std::move(member.outputs.back());
      member.outputs.pop_back();
    } else {
      ASSIGN_OR_RETURN(member.writing, Segment::Create(request.snapshot->size()));
      link.Share(member.writing, /*writable=*/true);
    }
    task.set_output(member.writing->id());
  }
  link.Send(std::move(frame));
  return absl::OkStatus();
}

absl::Status Crew::AwaitExecutor() {
  while (std::ranges::none_of(std::views::values(members_), &Member::ready)) {
    RETURN_IF_ERROR(TakeNews(absl::InfiniteDuration()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Crew::Answer>> Crew::Run(std::span<const Request> requests, bool validation) {
  ++runs_;
  step_ = requests[0].step;
  std::vector<int> micro_batches;
  micro_batches.reserve(requests.size());
  for (const Request& request : requests) micro_batches.push_back(request.micro_batches);
  dispatcher_.Begin(micro_batches, validation);
  results_.assign(dispatcher_.tasks().size(), {});
  outputs_.assign(dispatcher_.tasks().size(), nullptr);
  if (!validation) {
    for (Member& member : std::views::values(members_)) member.outputs_taken = 0;
  }

  while (!dispatcher_.done()) {
    const absl::Duration now = Uptime();
    for (const ExecutorId hung : dispatcher_.Hung(now))
      Dismiss(hung, "it has not answered for far longer than it usually takes");
    for (const Dispatcher::Attempt& attempt : dispatcher_.Dispatch(now))
      RETURN_IF_ERROR(Send(attempt, requests, validation));
    RETURN_IF_ERROR(TakeNews(dispatcher_.NextDeadline()));
  }
  return Gather(requests.size());
}

std::vector<Crew::Answer> Crew::Gather(size_t steps) {
  std::vector<Answer> answers(steps);
  for (size_t task = 0; task < results_.size(); ++task) {
    Answer& answer = answers[dispatcher_.tasks()[task].step];
    if (outputs_[task]) answer.outputs.push_back(std::move(outputs_[task]));
    if (answer.result.error().empty()) answer.result.MergeFrom(results_[task]);
  }
  return answers;
}

}  // namespace mlctl
