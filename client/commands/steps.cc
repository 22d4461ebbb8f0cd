#include "client/commands/steps.h"

#include <iostream>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cluster/result_folder.h"
#include "client/display/progress_display.h"
#include "client/display/text.h"
#include "core/spec/resolve.h"

namespace mlctl {

absl::StatusOr<v1::Job> ShowUntilEnd(Client& client, const std::string& job, FILE* out, absl::Time since) {
  ProgressDisplay display(out, since);
  return client.Watch(job, /*follow=*/true, [&](const v1::WatchJobResponse& update) { display.Show(update); });
}

absl::Status OutcomeOf(const v1::Job& job) {
  if (job.state() == v1::JOB_STATE_SUCCEEDED) return absl::OkStatus();
  if (job.state() == v1::JOB_STATE_FAILED)
    return absl::AbortedError(absl::StrCat("job ", job.id(), " failed: ", job.reason()));
  return absl::AbortedError(absl::StrCat("job ", job.id(), " was cancelled at step ", job.progress().step()));
}

absl::StatusOr<int64_t> Download(Client& client, const std::string& job, const std::string& checkpoint,
                                 const Path& folder) {
  ResultFolder result(folder);
  RETURN_IF_ERROR(client.Fetch(job, checkpoint, [&](const v1::FetchResultResponse& piece) {
    return result.Append(piece.file(), piece.data());
  }));
  RETURN_IF_ERROR(result.Commit());
  return result.Steps();
}

void WarnAbout(const PreparedJob& job) {
  const v1::JobSpec& spec = job.definition.spec();
  if (spec.schedule().warmup_steps() > spec.steps()) {
    std::cerr << "note: the job ends at step " << spec.steps() << ", within its warm-up of "
              << spec.schedule().warmup_steps() << '\n';
  }
  if (const int64_t rows = RowsOf(job.definition.train()); rows < spec.global_batch_size()) {
    std::cerr << "note: every batch is all " << rows << " rows of data.train, fewer than global_batch_size\n";
  }
  const std::string& reason = job.package->manifest().no_split_reason();
  if (reason.empty()) return;
  std::cerr << "note: "
            << (spec.micro_batch_size() < spec.global_batch_size() ? "micro_batch_size changes this model's gradient: "
                                                                   : "each batch stays whole, on one slot: ")
            << Printable(reason) << '\n';
}

}  // namespace mlctl
