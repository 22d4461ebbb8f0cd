#pragma once

#include <memory>
#include <string>

#include "coordinator/storage/job_folder.h"
#include "coordinator/storage/job_store.h"
#include "core/files/blob_store.h"
#include "core/files/package.h"

namespace mlctl {

// All that a coordinator stores: jobs.sqlite, blobs/ and jobs/ID/. It is locked for as long as it is
// open. Thread-safe.
class StateFolder {
 public:
  static absl::StatusOr<StateFolder> Open(const Path& path);

  const Path& path() const { return path_; }
  JobStore& jobs() const { return *jobs_; }
  const BlobStore& blobs() const { return blobs_; }

  // `id` is one that the coordinator made, never a client's text.
  JobFolder FolderOf(const std::string& id) const { return JobFolder(path_ / "jobs" / id); }
  JobLog LogOf(const std::string& id) const;
  absl::StatusOr<std::shared_ptr<const Package>> PackageOf(const v1::JobDefinition& job) const;

  // Deletes the job's row and files, and the blobs that nothing else uses.
  absl::Status Delete(const JobRecord& record) const;

 private:
  StateFolder(Path path, Fd lock, std::unique_ptr<JobStore> jobs, BlobStore blobs)
      : path_(std::move(path)), lock_(std::move(lock)), jobs_(std::move(jobs)), blobs_(std::move(blobs)) {}

  bool IsUsed(const std::string& blob) const { return jobs_->UsesBlob(blob).value_or(true); }

  Path path_;
  Fd lock_;
  std::unique_ptr<JobStore> jobs_;
  BlobStore blobs_;
};

}  // namespace mlctl
