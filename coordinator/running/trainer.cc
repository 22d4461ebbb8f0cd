#include "coordinator/running/trainer.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "coordinator/running/checkpointer.h"
#include "coordinator/running/pipeline.h"
#include "core/os/machine.h"
#include "core/spec/resolve.h"
#include "core/training/batches.h"
#include "core/training/parameter_server.h"
#include "core/training/round_engine.h"
#include "core/training/window.h"

namespace mlctl {
namespace {

// Waking a thread costs about as much as stepping a few tiles.
constexpr int64_t kTilesPerShard = 24;
constexpr absl::Duration kFlushEvery = absl::Milliseconds(200);
constexpr int64_t kMaxUnwrittenMetrics = 64 << 20;
constexpr absl::Duration kRetrySaveAfter = absl::Seconds(2);
constexpr absl::Duration kSampleEvery = absl::Milliseconds(500);
constexpr size_t kSamples = 10;
// A step with no guesses costs the shards about this many times its reduction.
constexpr double kPassesAStep = 4;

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
    *progress.mutable_speculation() = latest->speculation;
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
  const int window = WindowOf(job.spec(), package.manifest());
  const VectorCounts counts(job.spec(), window);
  // The state, its copy for a checkpoint, and another for the best. A slot keeps its gradient buffers, and
  // comes to hold a whole window's where another stalls.
  return Layout(package).snapshot_bytes *
         ((2 * counts.total()) + (job.has_val() ? counts.committed() : 0) + 1 + ((window + 1) * int64_t{slots}));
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
        speculates_(WindowOf(spec_, model_) > 1),
        engine_(spec_, WindowOf(spec_, model_), Layout(*trainer.package_).trained_elements, progress_),
        checkpointer_(
            spec_.checkpoint(), batches_.StepsPerEpoch(), trainer.folder_,
            [this] { return server_.State(engine_.places(), engine_.rolling_out()); }, metrics_, trainer.log_,
            progress_.step()),
        validation_(spec_.validation(), batches_.StepsPerEpoch(), Uptime()) {}

  absl::Status Train() {
    trainer_.Publish(progress_);
    RETURN_IF_ERROR(pipeline_.Refill(/*send=*/false));
    RETURN_IF_ERROR(crew().AwaitExecutor());
    clock_start_ = Uptime() - absl::Seconds(progress_.train_seconds());
    // The last run may have been stopped in the middle of this one.
    if (IsValidated(progress_.step()) && progress_.validation().step() != progress_.step()) RETURN_IF_ERROR(Validate());
    while (!engine_.done()) {
      const int64_t before = progress_.step();
      RETURN_IF_ERROR(TakeGradient());
      if (progress_.step() == before) continue;
      if (IsValidated(progress_.step()) || validation_.DueByClock(Uptime())) RETURN_IF_ERROR(Validate());
      trainer_.Publish(progress_);
      const double start = Seconds();
      if (!engine_.done()) checkpointer_.SaveIfDue(progress_, trainer_.checkpoint_requested_.exchange(false));
      shared_seconds_ += Seconds() - start;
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

  Crew& crew() const { return *trainer_.crew_; }

  absl::Status TakeGradient() {
    ASSIGN_OR_RETURN((const auto [step, answer]), pipeline_.Take());
    StepResult result = Combine(answer.result, model_.train(), batches_, step);
    const double start = Seconds();
    result.squared_norm = server_.Reduce(answer.outputs);
    const double reduce_seconds = Seconds() - start;
    ASSIGN_OR_RETURN(const std::optional<Move> move, engine_.Plan(result));
    if (move) {
      engine_.Observe(*move, server_.Advance(*move, *answer.outputs[0]));
      if (move->commit) {
        shared_seconds_ += std::min(Seconds() - start, kPassesAStep * reduce_seconds);
        Record(move->update, result, answer.result.seconds());
      }
    }
    crew().GiveBack(answer.outputs);
    // A validation that is due goes out first.
    return pipeline_.Refill(/*send=*/speculates_ || !IsValidated(progress_.step()));
  }

  void Record(const Update& update, const StepResult& result, double work_seconds) {
    const double seconds = Seconds();
    if (speculates_) {
      const double spent = seconds - progress_.train_seconds() - std::exchange(shared_seconds_, 0);
      progress_.set_seconds_saved(progress_.seconds_saved() + DataParallelSeconds(update.step, work_seconds) - spent);
    }
    progress_.set_train_seconds(seconds);
    progress_.set_serial_seconds(progress_.serial_seconds() + absl::ToDoubleSeconds(crew().TakeSerialTime()));
    metrics_.AddStep(seconds, speculates_ ? std::optional(progress_.rounds() - 1) : std::nullopt, update, result);
    progress_.set_loss(result.loss);
    progress_.set_metrics_bytes(metrics_.bytes());
  }

  // For a step on the same slots, were its work to divide evenly among as many as its batch allows.
  double DataParallelSeconds(int64_t step, double work_seconds) const {
    const int most_parts = model_.no_split_reason().empty()
                               ? spec_.global_batch_size() / std::max<int>(1, model_.train().min_rows())
                               : batches_.MicroBatches(step);
    return (work_seconds / std::max(1, std::min(crew().executors(), most_parts))) +
           absl::ToDoubleSeconds(crew().round_trip());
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
    const Dispatcher::Request shape{.micro_batches = batches.MicroBatches(step), .validation = true};
    ASSIGN_OR_RETURN(const Crew::Answer answer,
                     crew().Take(crew().Ask({.step = step, .shape = shape, .snapshot = server_.snapshot(0)})));
    shared_seconds_ += answer.result.seconds() / std::max(1, crew().executors());
    const StepResult result = Combine(answer.result, model_.eval(), batches, step);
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
  const bool speculates_;
  RoundEngine engine_;
  Checkpointer checkpointer_;
  Cadence validation_;
  Pipeline pipeline_{engine_, server_, crew(), batches_};
  // When training would have started, had it never been interrupted.
  absl::Duration clock_start_;
  absl::Duration flushed_;
  // What `data_parallel` would have spent too since the last committed step, beside its gradient.
  double shared_seconds_ = 0;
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
                   ParameterServer::Create(package_, spec, WindowOf(spec, package_->manifest()), shards));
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
  progress_.clear_speculation();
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
