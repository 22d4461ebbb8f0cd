#include "core/spec/resolve.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/files/dtype.h"
#include "core/text/plural.h"
#include "core/training/batches.h"
#include "core/training/window.h"

namespace mlctl {
namespace {

using Fault = std::optional<SpecFault>;

constexpr int64_t kDefaultCheckpointSeconds = 60;
constexpr double kMaxSteps = 1e12;
constexpr int64_t kMaxMicroBatches = 1 << 24;

Fault CheckColumns(const v1::Dataset& data, const v1::Graph& graph, const std::string& field) {
  if (data.columns().empty() || data.columns_size() != graph.inputs_size()) {
    return SpecFault{field, absl::StrCat("has ", Count(data.columns_size(), "column"), ", and the model takes ",
                                         graph.inputs_size())};
  }
  for (int i = 0; i < data.columns_size(); ++i) {
    const v1::Column& column = data.columns(i);
    const v1::Input& input = graph.inputs(i);
    if (column.shape().empty() || column.shape(0) < 1) return SpecFault{field, "has no rows"};
    const std::span<const int64_t> row = std::span(column.shape()).subspan(1);
    if (column.dtype() != input.dtype() || !std::ranges::equal(row, input.row_shape())) {
      return SpecFault{
          field, absl::StrCat("has rows of ", DescribeArray(column.dtype(), row), " for '", input.name(),
                              "', and the model was packaged for ", DescribeArray(input.dtype(), input.row_shape()))};
    }
    if (column.shape(0) != RowsOf(data)) return SpecFault{field, "has columns of different lengths"};
  }
  return std::nullopt;
}

Fault CheckBatches(const Batches& batches, const v1::Graph& graph, const std::string& field) {
  if (batches.FewestRows() < graph.min_rows()) {
    return SpecFault{field, absl::StrCat("leaves a batch of ", batches.FewestRows(), ", and the model needs at least ",
                                         graph.min_rows(), " rows; change the batch sizes, or set data.drop_last")};
  }
  if (graph.max_rows() > 0 && batches.MostRows() > graph.max_rows()) {
    return SpecFault{field, absl::StrCat("makes batches of ", batches.MostRows(), " rows, and the model takes at most ",
                                         graph.max_rows(), "; set micro_batch_size")};
  }
  return std::nullopt;
}

Fault CheckMicroBatches(const v1::JobDefinition& job, const v1::Package& package, int micro_batch_size) {
  v1::JobSpec spec = job.spec();
  spec.set_micro_batch_size(micro_batch_size);
  if (std::max<int64_t>(spec.global_batch_size(), RowsOf(job.val())) / micro_batch_size > kMaxMicroBatches) {
    return SpecFault{"micro_batch_size", absl::StrCat("cuts a batch into more than ", kMaxMicroBatches, " parts")};
  }
  const std::string field = job.spec().has_micro_batch_size() ? "micro_batch_size" : "global_batch_size";
  if (Fault fault = CheckBatches(Batches::Training(spec, RowsOf(job.train())), package.train(), field)) return fault;
  if (!job.has_val()) return std::nullopt;
  return CheckBatches(Batches::Validation(spec, RowsOf(job.val())), package.eval(), "data.val");
}

// The size that gives each of `slots` a task, or the nearest that the model takes.
int ChooseMicroBatchSize(const v1::JobDefinition& job, const v1::Package& package, int slots) {
  const int whole = job.spec().global_batch_size();
  if (!package.no_split_reason().empty()) return whole;
  const int most = package.train().max_rows() > 0 ? std::min(whole, package.train().max_rows()) : whole;
  const int rows = static_cast<int>(std::min<int64_t>(whole, RowsOf(job.train())));
  for (int parts = std::clamp(slots / UsefulWindow(job.spec(), package), 1, rows); parts > 1; --parts) {
    const int size = std::min<int64_t>(most, CeilDiv(rows, parts));
    if (!CheckMicroBatches(job, package, size)) return size;
  }
  return most;
}

double StepsOf(const v1::JobDefinition& job) {
  if (job.spec().has_steps()) return static_cast<double>(job.spec().steps());
  const int64_t per_epoch = Batches::Training(job.spec(), RowsOf(job.train())).StepsPerEpoch();
  return std::max(1.0, std::round(job.spec().epochs() * static_cast<double>(per_epoch)));
}

void ResolveOptimizer(v1::OptimizerSpec& optimizer) {
  optimizer.set_type(optimizer.type());
  optimizer.set_lr(optimizer.lr());
  if (!optimizer.has_weight_decay())
    optimizer.set_weight_decay(optimizer.type() == v1::OPTIMIZER_TYPE_ADAMW ? 0.01 : 0);
  if (optimizer.type() == v1::OPTIMIZER_TYPE_SGD) {
    optimizer.set_momentum(optimizer.momentum());
    return;
  }
  optimizer.set_eps(optimizer.eps());
  if (optimizer.betas().empty()) {
    optimizer.add_betas(0.9);
    optimizer.add_betas(0.999);
  }
}

void ResolveStrategy(v1::StrategySpec& strategy) {
  strategy.set_type(strategy.type());
  if (strategy.type() != v1::STRATEGY_TYPE_SPECULATIVE) return;
  strategy.set_rule(strategy.rule());
  if (strategy.rule() == v1::RULE_GUARDED) {
    strategy.set_tolerance(strategy.tolerance());
    return;
  }
  strategy.set_window(strategy.window());
  strategy.set_threshold(strategy.threshold());
  strategy.set_ema_decay(strategy.ema_decay());
  strategy.set_aggregate(strategy.aggregate());
}

}  // namespace

int64_t RowsOf(const v1::Dataset& dataset) {
  return dataset.columns().empty() || dataset.columns(0).shape().empty() ? 0 : dataset.columns(0).shape(0);
}

std::set<std::string> BlobsOf(const v1::JobDefinition& job) {
  std::set<std::string> blobs = {job.package()};
  for (const v1::Dataset* data : {&job.train(), &job.val()}) {
    for (const v1::Column& column : data->columns()) blobs.insert(column.blob());
  }
  return blobs;
}

bool HasEnded(v1::JobState state) { return state != v1::JOB_STATE_QUEUED && state != v1::JOB_STATE_RUNNING; }

Fault CheckDefinition(const v1::JobDefinition& job, const v1::Package& package) {
  const v1::JobSpec& spec = job.spec();
  if (Fault fault = CheckSpec(spec)) return fault;
  if (Fault fault = CheckColumns(job.train(), package.train(), "data.train")) return fault;
  if (job.has_val()) {
    if (!package.has_eval()) {
      return SpecFault{"data.val", "cannot be used: the model has no graph for eval(). " + package.no_eval_reason()};
    }
    if (Fault fault = CheckColumns(job.val(), package.eval(), "data.val")) return fault;
  }
  if (spec.data().drop_last() && RowsOf(job.train()) < spec.global_batch_size()) {
    return SpecFault{"data.drop_last", absl::StrCat("leaves nothing to train on: data.train has ", RowsOf(job.train()),
                                                    " rows, and a batch is ", spec.global_batch_size())};
  }
  if (StepsOf(job) > kMaxSteps) return SpecFault{"epochs", absl::StrCat("comes to more than ", kMaxSteps, " steps")};
  return CheckMicroBatches(
      job, package, spec.has_micro_batch_size() ? spec.micro_batch_size() : ChooseMicroBatchSize(job, package, 1));
}

void Resolve(v1::JobDefinition& job, const v1::Package& package) {
  v1::JobSpec& spec = *job.mutable_spec();
  spec.set_steps(static_cast<int64_t>(StepsOf(job)));
  spec.clear_epochs();
  spec.set_seed(spec.seed());
  spec.mutable_data()->set_shuffle(spec.data().shuffle());
  ResolveOptimizer(*spec.mutable_optimizer());
  ResolveStrategy(*spec.mutable_strategy());

  v1::ScheduleSpec& schedule = *spec.mutable_schedule();
  schedule.set_type(schedule.type());
  if (schedule.type() != v1::SCHEDULE_TYPE_CONSTANT && !schedule.has_steps()) {
    schedule.set_steps(std::max(spec.steps(), schedule.warmup_steps()));
  }

  v1::CheckpointSpec& checkpoint = *spec.mutable_checkpoint();
  if (!checkpoint.has_every() && !checkpoint.has_every_steps() && !checkpoint.has_every_epochs()) {
    checkpoint.mutable_every()->set_seconds(kDefaultCheckpointSeconds);
  }
  checkpoint.set_keep(checkpoint.keep());
  spec.set_placement(v1::PLACEMENT_CENTRAL);
  PinToCluster(job, package, 0, 0);
}

void PinToCluster(v1::JobDefinition& job, const v1::Package& package, int slots, int threads) {
  v1::JobSpec& spec = *job.mutable_spec();
  if (!spec.has_threads() && slots > 0) spec.set_threads(threads);
  if (spec.has_micro_batch_size()) return;
  if (spec.slots().has_max()) {
    spec.set_micro_batch_size(ChooseMicroBatchSize(job, package, spec.slots().max()));
  } else if (slots > 0 || !package.no_split_reason().empty()) {
    spec.set_micro_batch_size(ChooseMicroBatchSize(job, package, std::max(slots, spec.slots().min())));
  }
}

}  // namespace mlctl
