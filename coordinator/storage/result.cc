#include "coordinator/storage/result.h"

#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "core/spec/yaml_writer.h"
#include "core/training/report.h"

namespace mlctl {
namespace {

std::string Summary(const v1::Job& job, const v1::Progress& progress) {
  nlohmann::ordered_json summary = {
      {"id", job.id()},
      {"name", job.name()},
      {"steps", progress.step()},
      {"rounds", progress.rounds()},
      {"steps_per_round", static_cast<double>(progress.step()) / static_cast<double>(progress.rounds())},
      {"gradient_evaluations", progress.gradient_evaluations()},
      {"train_seconds", progress.train_seconds()},
      {"serial_seconds", progress.serial_seconds()},
      {"loss", progress.loss()},
      {"val_loss", nullptr},
  };
  if (progress.has_validation()) {
    summary["val_loss"] = progress.validation().loss();
    for (const v1::NamedValue& metric : progress.validation().metrics())
      summary["val_" + metric.name()] = metric.value();
    summary["validated_at_step"] = progress.validation().step();
  }
  if (const auto report = SpeculationReport::Of(job, progress)) report->AddTo(summary);
  return summary.dump(2) + "\n";
}

}  // namespace

absl::Status WriteResult(const StateFolder& state, const JobRecord& record, const Checkpoint& checkpoint,
                         ResultSink sink) {
  ASSIGN_OR_RETURN(const auto package, state.PackageOf(record.definition));
  ASSIGN_OR_RETURN(std::vector<TensorView> weights, checkpoint.StateDict(*package));
  RETURN_IF_ERROR(WriteSafetensors(std::move(weights), {{"format", "pt"}},
                                   [&](std::string_view bytes) { return sink("model.safetensors", bytes); }));
  RETURN_IF_ERROR(sink("job.yaml", WriteYaml(record.definition.spec())));
  const auto metrics = [&](std::string_view lines) { return sink("metrics.jsonl", lines); };
  RETURN_IF_ERROR(metrics(""));
  RETURN_IF_ERROR(
      state.FolderOf(record.job.id()).ReadMetrics(0, checkpoint.progress.metrics_bytes(), metrics).status());
  return sink("summary.json", Summary(record.job, checkpoint.progress));
}

}  // namespace mlctl
