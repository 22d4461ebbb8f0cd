#include "coordinator/running/trainer.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "coordinator/running/checkpointer.h"
#include "core/os/machine.h"
#include "core/spec/resolve.h"
#include "core/training/batches.h"
#include "core/training/optimizer_state.h"
#include "core/training/parameter_server.h"

namespace mlctl {
namespace {

// Waking a thread costs about as much as stepping a few tiles.
constexpr int64_t kTilesPerShard = 24;
constexpr absl::Duration kFlushEvery = absl::Milliseconds(200);
constexpr int64_t kMaxUnwrittenMetrics = 64 << 20;
constexpr absl::Duration kRetrySaveAfter = absl::Seconds(2);
constexpr absl::Duration kSampleEvery = absl::Milliseconds(500);
constexpr size_t kSamples = 10;

// The means over a whole batch. A micro-batch with a count of zero has no say in them.
StepResult Combine(const v1::TaskResult& parts, const v1::Graph& graph, const Batches& batches, int64_t step) {
  StepResult result{.metrics = std::vector<double>(graph.metrics_size()), .error = parts.error()};
  double rows = 0;
  for (int i = 0; result.error.empty() && i < parts.micro_batches_size(); ++i) {
    const v1::TaskResult::MicroBatch& part = parts.micro_batches(i);
    const auto own_rows = static_cast<double>(batches.RowCount(step, i));
    rows += own_rows;
    result.count += part.count();
    if (part.count() != 0) result.loss += part.count() * part.loss();
    for (int m = 0; m < std::min(graph.metrics_size(), part.metrics_size()); ++m) {
      const double weight = graph.metrics(m).by_rows() ? own_rows : part.count();
      if (weight != 0) result.metrics[m] += weight * part.metrics(m);
    }
  }
  result.loss /= result.count;
  for (int m = 0; m < graph.metrics_size(); ++m) result.metrics[m] /= graph.metrics(m).by_rows() ? rows : result.count;
  return result;
}

// Loads the latest checkpoint, if there is one, and returns how far it had come.
absl::StatusOr<v1::Progress> Restore(const JobFolder& folder, const JobLog& log, ParameterServer& server) {
  RETURN_IF_ERROR(MakeFolder(folder.path()));
  AtomicFile::RemoveLeftovers(folder.path());
  ASSIGN_OR_RETURN(const std::optional<Checkpoint> latest, folder.OpenLatest(log));
  v1::Progress progress;
  if (latest) {
    RETURN_IF_ERROR(server.Restore(latest->file));
    progress = latest->progress;
  }
  // The best is written on its own, and a crash may have left it ahead of the latest or behind it.
  progress.clear_best();
  if (const absl::StatusOr<Checkpoint> best = folder.Open("best", log); best.ok()) {
    *progress.mutable_best() = best->progress.best();
  }
  return progress;
}

}  // namespace

int64_t MemoryNeeded(const v1::JobDefinition& job, const Package& package, int slots) {
  const int64_t window = WindowOf(job.spec(), package.manifest());
  const int64_t committed = 1 + std::ssize(OptimizerStateNames(job.spec().optimizer()));
  const int64_t state = committed + (window > 1 ? window : 0);
  // Validation copies the state for the best checkpoint and, where it falls within a round, to undo that.
  const int64_t for_validation = job.has_val() ? committed + (window > 1 ? state : 0) : 0;
  // The state, its copy for a checkpoint, and a round's gradients, of which a slot may take an extra one or two.
  return Layout(package).snapshot_bytes * ((2 * state) + window + (2 * int64_t{slots}) + for_validation);
}

// The part of a run that only its own thread touches.
class Trainer::Loop {
 public:
  Loop(Trainer& trainer, ParameterServer server, v1::Progress progress, MetricsLog metrics)
      : trainer_(trainer),
        spec_(trainer.job_.spec()),
        model_(trainer.package_->manifest()),
        batches_(Batches::Training(spec_, RowsOf(trainer.job_.train()))),
        server_(std::move(server)),
        progress_(std::move(progress)),
        metrics_(std::move(metrics)),
        engine_(spec_, WindowOf(spec_, model_), Layout(*trainer.package_).trained_elements, progress_),
        checkpointer_(spec_.checkpoint(), batches_.StepsPerEpoch(), trainer.folder_, server_.State(), metrics_,
                      trainer.log_, progress_.step()),
        validation_(spec_.validation(), batches_.StepsPerEpoch(), Uptime()) {}

  absl::Status Train() {
    trainer_.Publish(progress_);
    RETURN_IF_ERROR(trainer_.crew_->AwaitExecutor());
    clock_start_ = Uptime() - absl::Seconds(progress_.train_seconds());
    // The last run may have been stopped in the middle of this one.
    if (IsValidated(progress_.step()) && progress_.validation().step() != progress_.step()) RETURN_IF_ERROR(Validate());
    while (engine_.StepsToPlan() > 0) {
      RETURN_IF_ERROR(RunRound());
      trainer_.Publish(progress_);
      if (engine_.StepsToPlan() > 0) checkpointer_.SaveIfDue(progress_, trainer_.checkpoint_requested_.exchange(false));
      RETURN_IF_ERROR(FlushMetrics(kFlushEvery));
    }
    return absl::OkStatus();
  }

  // Returns the run's outcome. A job that has finished holds on to its result until there is room for it.
  absl::Status Finish(const absl::Status& outcome) {
    trainer_.Publish(progress_);
    absl::Status saved = checkpointer_.SaveLast(progress_, last_is_best_);
    if (saved.ok()) return outcome;
    trainer_.log_(absl::StrCat("could not save step ", progress_.step(), outcome.ok() ? ", and keeps trying" : "", ": ",
                               saved.message()));
    while (outcome.ok() && !saved.ok()) {
      if (!trainer_.Sleep(kRetrySaveAfter)) break;
      saved = checkpointer_.SaveLast(progress_, last_is_best_);
    }
    if (saved.ok()) return outcome;
    trainer_.Publish(trainer_.folder_.LatestProgress());
    return outcome.ok() ? absl::CancelledError() : outcome;
  }

 private:
  double Seconds() const { return absl::ToDoubleSeconds(Uptime() - clock_start_); }

  absl::Status RunRound() {
    std::vector<Crew::Request> requests;
    for (int i = 0; i < engine_.StepsToPlan(); ++i) {
      const int64_t step = progress_.step() + i;
      requests.push_back({.step = step, .micro_batches = batches_.MicroBatches(step), .snapshot = server_.guess(i)});
    }
    ASSIGN_OR_RETURN(std::vector<Crew::Answer> answers, trainer_.crew_->Run(requests, /*validation=*/false));
    std::vector<StepOutputs> outputs;
    std::vector<StepResult> results;
    for (size_t i = 0; i < answers.size(); ++i) {
      outputs.push_back(std::move(answers[i].outputs));
      results.push_back(Combine(answers[i].result, model_.train(), batches_, requests[i].step));
    }
    const std::vector<double> squared_norms = server_.Reduce(outputs);
    for (size_t i = 0; i < results.size(); ++i) results[i].squared_norm = squared_norms[i];

    ASSIGN_OR_RETURN(const std::vector<Update> updates, engine_.Updates(results));
    // A round happens whole or not at all, and a validation within it may be cut short.
    std::optional<v1::Progress> start;
    if (std::ranges::any_of(updates | std::views::drop(1), [&](const Update& u) { return IsValidated(u.step); })) {
      RETURN_IF_ERROR(undo_.Take(server_.State()));
      start = progress_;
    }
    const int accepted =
        engine_.Decide(engine_.needs_rollout() ? server_.RollOut(outputs, updates) : std::vector<double>());
    if (engine_.needs_rollout()) server_.ShiftGuesses(accepted, static_cast<int>(updates.size()));
    absl::Status status = Commit(outputs, std::span(updates).first(accepted), results);
    if (!status.ok() && start) {
      undo_.PutBack(server_.State());
      progress_ = *start;
    }
    return status;
  }

  // Pauses at the steps that are validated.
  absl::Status Commit(std::span<const StepOutputs> outputs, std::span<const Update> updates,
                      std::span<const StepResult> results) {
    size_t done = 0;
    for (size_t end = 1; end <= updates.size(); ++end) {
      const int64_t step = updates[end - 1].step + 1;
      const bool last = end == updates.size();
      const bool validate = IsValidated(step) || (last && validation_.DueByClock(Uptime()));
      if (!validate && !last) continue;
      server_.Commit(outputs.subspan(done, end - done), updates.subspan(done, end - done));
      progress_.set_train_seconds(Seconds());
      for (; done < end; ++done) metrics_.AddStep(progress_.train_seconds(), updates[done], results[done]);
      progress_.set_step(step);
      progress_.set_loss(results[end - 1].loss);
      progress_.set_metrics_bytes(metrics_.bytes());
      if (validate) RETURN_IF_ERROR(Validate());
    }
    return absl::OkStatus();
  }

  // Whether the job validates once this many steps are committed.
  bool IsValidated(int64_t step) const {
    const auto& at_steps = spec_.validation().at_steps();
    return trainer_.job_.has_val() && step > 0 &&
           (step == spec_.steps() || validation_.DueBySteps(step - 1, step) ||
            std::ranges::find(at_steps, step) != at_steps.end());
  }

  absl::Status Validate() {
    RETURN_IF_ERROR(FlushMetrics(absl::ZeroDuration()));
    const int64_t step = progress_.step();
    const Batches batches = Batches::Validation(spec_, RowsOf(trainer_.job_.val()));
    const Crew::Request request{
        .step = step, .micro_batches = batches.MicroBatches(step), .snapshot = server_.guess(0)};
    ASSIGN_OR_RETURN(const auto answers, trainer_.crew_->Run({&request, 1}, /*validation=*/true));
    const StepResult result = Combine(answers[0].result, model_.eval(), batches, step);
    if (!result.error.empty()) {
      return absl::InvalidArgumentError(absl::StrCat("validation at step ", step, ": ", result.error));
    }

    v1::Validation& validation = *progress_.mutable_validation();
    validation.Clear();
    validation.set_step(step);
    validation.set_loss(result.loss);
    std::string line = absl::StrCat("step ", step, ": val_loss ", result.loss);
    for (int i = 0; i < model_.eval().metrics_size(); ++i) {
      v1::NamedValue& metric = *validation.add_metrics();
      metric.set_name(model_.eval().metrics(i).name());
      metric.set_value(result.metrics[i]);
      absl::StrAppend(&line, ", val_", metric.name(), " ", metric.value());
    }
    trainer_.log_(line);
    metrics_.AddValidation(Seconds(), validation);
    progress_.set_metrics_bytes(metrics_.bytes());
    validation_.Done(Uptime());

    if (std::isfinite(result.loss) && (!progress_.has_best() || result.loss < progress_.best().loss())) {
      *progress_.mutable_best() = validation;
      last_is_best_ = step == spec_.steps();
      if (!last_is_best_) checkpointer_.SaveBest(progress_);
    }
    return absl::OkStatus();
  }

  // Rides out a full disk for as long as the lines fit in memory.
  absl::Status FlushMetrics(absl::Duration older_than) {
    const absl::Duration now = Uptime();
    if (now - flushed_ < older_than) return absl::OkStatus();
    flushed_ = now;
    const absl::Status status = metrics_.Flush();
    return metrics_.waiting_bytes() > kMaxUnwrittenMetrics ? status : absl::OkStatus();
  }

  Trainer& trainer_;
  const v1::JobSpec& spec_;
  const v1::Package& model_;
  const Batches batches_;
  ParameterServer server_;
  v1::Progress progress_;
  MetricsLog metrics_;
  RoundEngine engine_;
  Checkpointer checkpointer_;
  Cadence validation_;
  StateCopy undo_;
  // When training would have started, had it never been interrupted.
  absl::Duration clock_start_;
  absl::Duration flushed_;
  bool last_is_best_ = false;
};

Trainer::Trainer(v1::JobDefinition job, std::shared_ptr<const Package> package, JobFolder folder, JobLog log,
                 v1::Progress progress)
    : job_(std::move(job)),
      package_(std::move(package)),
      folder_(std::move(folder)),
      log_(std::move(log)),
      crew_(std::make_shared<Crew>(job_, log_)),
      progress_(std::move(progress)) {}

absl::Status Trainer::Run() try {
  const absl::Cleanup disband = [&] { crew_->Disband(); };
  const v1::JobSpec& spec = job_.spec();
  const int shards = static_cast<int>(std::clamp<int64_t>(Layout(*package_).tiles / kTilesPerShard, 1, UsableCores()));
  ASSIGN_OR_RETURN(ParameterServer server,
                   ParameterServer::Create(package_, spec.optimizer(), WindowOf(spec, package_->manifest()), shards));
  ASSIGN_OR_RETURN(v1::Progress progress, Restore(folder_, log_, server));
  ASSIGN_OR_RETURN(MetricsLog metrics,
                   MetricsLog::Open(folder_.metrics(), progress.metrics_bytes(), package_->manifest().train()));
  log_(absl::StrCat("training from step ", progress.step(), " with micro_batch_size ", spec.micro_batch_size(),
                    " and threads ", spec.threads()));
  Loop loop(*this, std::move(server), std::move(progress), std::move(metrics));
  return loop.Finish(loop.Train());
} catch (const std::exception& error) {
  return absl::InternalError(absl::StrCat("the coordinator failed on this job: ", error.what()));
}

void Trainer::Stop() {
  crew_->Interrupt();
  const absl::MutexLock lock(mutex_);
  stopped_ = true;
}

bool Trainer::Sleep(absl::Duration length) {
  const absl::MutexLock lock(mutex_);
  return !mutex_.AwaitWithTimeout(absl::Condition(&stopped_), length);
}

void Trainer::Publish(const v1::Progress& progress) {
  const absl::Duration now = Uptime();
  const absl::MutexLock lock(mutex_);
  const bool advanced = progress.step() > progress_.step();
  progress_ = progress;
  if (advanced) {
    if (!samples_.empty()) {
      steps_per_second_ = static_cast<double>(progress.step() - samples_.front().step) /
                          absl::ToDoubleSeconds(now - samples_.front().time);
    }
    if (samples_.empty() || now - samples_.back().time >= kSampleEvery) {
      samples_.push_back({.time = now, .step = progress.step()});
    }
    if (samples_.size() > kSamples) samples_.pop_front();
  }
}

void Trainer::Describe(v1::Job& job) const {
  const absl::MutexLock lock(mutex_);
  *job.mutable_progress() = progress_;
  job.set_steps_per_second(steps_per_second_);
}

int64_t Trainer::RequestCheckpoint() {
  const absl::MutexLock lock(mutex_);
  checkpoint_requested_ = true;
  return progress_.step();
}

}  // namespace mlctl
