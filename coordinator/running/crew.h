// The executors of one job, behind a call that takes steps and returns their gradients.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "coordinator/planning/dispatcher.h"
#include "coordinator/running/executor.h"
#include "coordinator/storage/job_folder.h"

namespace mlctl {

// Carries out the dispatcher's decisions over the executors' links. Executors come, go and die without
// the caller of `Run` hearing of it. Any thread may post news or interrupt; one thread runs.
class Crew {
 public:
  struct Joined {
    std::shared_ptr<const Executor> executor;
  };
  struct Received {
    ExecutorId executor;
    v1::Frame frame;
  };
  struct Lost {
    ExecutorId executor;
  };
  // An executor that had this job died. It may have been lost already.
  struct Crashed {
    std::string cause;
  };
  using News = std::variant<Joined, Received, Lost, Crashed>;

  struct Request {
    int64_t step;
    int micro_batches;
    std::shared_ptr<Segment> snapshot;
  };

  struct Answer {
    // A gradient for each task, in order. They last until the next round of training.
    std::vector<std::shared_ptr<Segment>> outputs;
    // Every micro-batch's scalars in order, or the first error.
    v1::TaskResult result;
  };

  Crew(v1::JobDefinition job, JobLog log) : job_(std::move(job)), log_(std::move(log)) {}

  void Post(News news);

  // Makes `Run` fail with kCancelled, now and from now on.
  void Interrupt();

  // Returns once an executor can take a task.
  absl::Status AwaitExecutor();

  // Returns once every task is answered. Fails if executors keep dying and no task gets done.
  absl::StatusOr<std::vector<Answer>> Run(std::span<const Request> requests, bool validation);

  // Lets go of the links and their memory.
  void Disband();

 private:
  struct Member {
    std::shared_ptr<const Executor> executor;
    bool ready = false;
    // The member's own gradient buffers. The first `outputs_taken` hold answers of this round.
    std::vector<std::shared_ptr<Segment>> outputs = {};
    size_t outputs_taken = 0;
    // The buffer of its attempt. Nobody else has it until the member answers, however late.
    std::shared_ptr<Segment> writing = nullptr;
    // The call of `Run` in which each snapshot was last sent to it.
    absl::flat_hash_map<int64_t, int64_t> published = {};
  };

  // Waits for news until the deadline, and acts on it.
  absl::Status TakeNews(absl::Duration deadline);
  void Handle(Joined& news);
  void Handle(Received& news);
  void Handle(Lost& news);
  void Handle(Crashed& news);
  void Accept(Member& member, v1::TaskResult& result);
  // Returns whether it leaves a task undone.
  bool Remove(ExecutorId executor);
  // Stops an executor for a fault, which counts as a crash.
  void Dismiss(ExecutorId executor, std::string_view cause);
  absl::Status Send(const Dispatcher::Attempt& attempt, std::span<const Request> requests, bool validation);
  std::vector<Answer> Gather(size_t steps);

  const v1::JobDefinition job_;
  const JobLog log_;

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<News> inbox_;
  bool interrupted_ = false;

  Dispatcher dispatcher_;
  std::map<ExecutorId, Member> members_;
  int64_t runs_ = 0;
  // The first step of the call of `Run`, for the log.
  int64_t step_ = 0;
  // By task.
  std::vector<v1::TaskResult> results_;
  std::vector<std::shared_ptr<Segment>> outputs_;
  // Since a task was last answered: crashes, departures that the job itself may have caused, and the most
  // members that there were. A worker that cannot load the job while others can is not the job's fault.
  size_t crashes_ = 0;
  size_t suspects_ = 0;
  size_t most_members_ = 0;
  std::string last_crash_;
  // Faults on loading. Each is logged once, since a sick worker repeats it for as long as the job runs.
  std::set<std::string> logged_faults_;
};

}  // namespace mlctl
