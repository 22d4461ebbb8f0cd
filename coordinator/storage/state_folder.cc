#include "coordinator/storage/state_folder.h"

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "core/spec/resolve.h"

namespace mlctl {
namespace {

// For an upload whose job was never submitted.
constexpr absl::Duration kKeepUnusedBlobs = absl::Hours(24);

}  // namespace

absl::StatusOr<StateFolder> StateFolder::Open(const Path& path) {
  RETURN_IF_ERROR(MakeFolder(path, 0700));
  absl::StatusOr<Fd> lock = LockFile(path / "coordinator.lock", /*wait=*/false);
  if (absl::IsAlreadyExists(lock.status())) {
    return absl::AlreadyExistsError(absl::StrCat("another coordinator is using ", path.string()));
  }
  RETURN_IF_ERROR(lock.status());
  RETURN_IF_ERROR(MakeFolder(path / "jobs", 0700));
  ASSIGN_OR_RETURN(BlobStore blobs, BlobStore::Open(path / "blobs"));
  ASSIGN_OR_RETURN(std::unique_ptr<JobStore> jobs, JobStore::Open(path / "jobs.sqlite"));
  AtomicFile::RemoveLeftovers(blobs.folder());
  StateFolder folder(path, *std::move(lock), std::move(jobs), std::move(blobs));
  folder.blobs_.RemoveUnused(kKeepUnusedBlobs, [&](const std::string& blob) { return folder.IsUsed(blob); });
  return folder;
}

JobLog StateFolder::LogOf(const std::string& id) const {
  return [id, &jobs = *jobs_](const std::string& text) {
    LOG(INFO) << "job " << id << ": " << text;
    const absl::Status stored = jobs.AddEvent(id, text);
    LOG_IF(WARNING, !stored.ok()) << stored.message();
  };
}

absl::StatusOr<std::shared_ptr<const Package>> StateFolder::PackageOf(const v1::JobDefinition& job) const {
  ASSIGN_OR_RETURN(const Path path, blobs_.PathOf(job.package()));
  return Package::Open(path);
}

absl::Status StateFolder::Delete(const JobRecord& record) const {
  // The files go first: that frees the disk for the database, and a crash leaves a row to delete again.
  std::error_code error;
  std::filesystem::remove_all(FolderOf(record.job.id()).path(), error);
  if (error) return absl::InternalError(absl::StrCat("cannot delete the job's files: ", error.message()));
  RETURN_IF_ERROR(jobs_->Delete(record.job.id()));
  for (const std::string& blob : BlobsOf(record.definition)) {
    ASSIGN_OR_RETURN(const Path path, blobs_.PathOf(blob));
    if (!IsUsed(blob)) std::filesystem::remove(path, error);
  }
  return absl::OkStatus();
}

}  // namespace mlctl
