#include "coordinator/running/checkpointer.h"

#include <unistd.h>

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "core/os/machine.h"

namespace mlctl {

Checkpointer::Checkpointer(v1::CheckpointSpec spec, int64_t steps_per_epoch, JobFolder folder,
                           std::vector<TensorView> state, MetricsLog& metrics, JobLog log, int64_t step)
    : spec_(std::move(spec)),
      folder_(std::move(folder)),
      state_(std::move(state)),
      metrics_(metrics),
      log_(std::move(log)),
      cadence_(spec_, steps_per_epoch, Uptime()),
      started_step_(step),
      saved_step_(step) {}

// A milestone that could not be written passes to the next checkpoint.
CheckpointKind Checkpointer::KindAt(int64_t step) const {
  return PassesMultiple(saved_step_, step, spec_.keep_every_steps()) ? CheckpointKind::kMilestone
                                                                     : CheckpointKind::kPeriodic;
}

void Checkpointer::SaveIfDue(const v1::Progress& progress, bool wanted) {
  const int64_t step = progress.step();
  const absl::Duration now = Uptime();
  // One that is due at a step waits for a slow disk. One that is due by the clock can come later.
  const bool due = cadence_.DueBySteps(started_step_, step) ||
                   PassesMultiple(started_step_, step, spec_.keep_every_steps()) ||
                   (cadence_.DueByClock(now) && !periodic_.busy());
  if (!due && !wanted) return;
  periodic_.Wait();
  started_step_ = step;
  cadence_.Done(now);
  Start(periodic_, progress, KindAt(step));
}

void Checkpointer::SaveBest(const v1::Progress& progress) {
  best_.Wait();
  Start(best_, progress, CheckpointKind::kBest);
}

absl::Status Checkpointer::SaveLast(const v1::Progress& progress, bool best) {
  periodic_.Wait();
  best_.Wait();
  const int64_t step = progress.step();
  if (step == 0) return absl::OkStatus();
  // This step may be saved already, but not with the validation that followed it.
  std::error_code ignored;
  const bool milestone = std::filesystem::exists(folder_.checkpoint(step, CheckpointKind::kMilestone), ignored);
  const CheckpointKind kind = milestone ? CheckpointKind::kMilestone : KindAt(step);
  RETURN_IF_ERROR(metrics_.Flush());
  RETURN_IF_ERROR(Write(progress, kind, state_));
  if (!best) return absl::OkStatus();
  const Path best_path = folder_.checkpoint(step, CheckpointKind::kBest);
  if (link(folder_.checkpoint(step, kind).c_str(), best_path.c_str()) != 0) {
    return Write(progress, CheckpointKind::kBest, state_);
  }
  RETURN_IF_ERROR(MoveDurably(best_path, best_path));
  folder_.Prune(CheckpointKind::kBest, 1);
  return absl::OkStatus();
}

void Checkpointer::Start(Writer& writer, const v1::Progress& progress, CheckpointKind kind) {
  absl::StatusOr<std::vector<TensorView>> copy = Copy(writer, kind);
  Report(copy.status(), progress.step());
  if (!copy.ok()) return;
  writer.done = std::async(std::launch::async, [this, progress, kind, tensors = *std::move(copy)] {
    Report(Write(progress, kind, tensors), progress.step());
  });
}

absl::StatusOr<std::vector<TensorView>> Checkpointer::Copy(Writer& writer, CheckpointKind kind) {
  RETURN_IF_ERROR(metrics_.Flush());
  std::vector<TensorView> tensors = state_;
  if (kind == CheckpointKind::kBest) std::erase_if(tensors, [](const TensorView& t) { return IsGuess(t.name); });
  if (!writer.copy) {
    int64_t bytes = 0;
    for (const TensorView& tensor : tensors) bytes += std::ssize(tensor.bytes);
    ASSIGN_OR_RETURN(writer.copy, Segment::Create(bytes));
  }
  char* next = writer.copy->data();
  for (TensorView& tensor : tensors) {
    std::ranges::copy(tensor.bytes, next);
    tensor.bytes = {next, tensor.bytes.size()};
    next += tensor.bytes.size();
  }
  return tensors;
}

absl::Status Checkpointer::Write(const v1::Progress& progress, CheckpointKind kind, std::vector<TensorView> tensors) {
  RETURN_IF_ERROR(metrics_.Sync());
  RETURN_IF_ERROR(WriteCheckpoint(folder_.checkpoint(progress.step(), kind), progress, std::move(tensors)));
  if (kind == CheckpointKind::kBest) {
    folder_.Prune(kind, 1);
    return absl::OkStatus();
  }
  folder_.Prune(CheckpointKind::kPeriodic, spec_.keep());
  saved_step_ = progress.step();
  log_(absl::StrCat("saved step ", progress.step()));
  return absl::OkStatus();
}

void Checkpointer::Report(const absl::Status& status, int64_t step) const {
  if (!status.ok()) log_(absl::StrCat("could not save step ", step, ", and goes on: ", status.message()));
}

}  // namespace mlctl
