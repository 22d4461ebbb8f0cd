// The job database: each job's definition, state and log, in SQLite.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "core/os/file.h"
#include "mlctl/v1/job.pb.h"

namespace SQLite {  // NOLINT(readability-identifier-naming)
class Database;
}  // namespace SQLite

namespace mlctl {

struct JobRecord {
  // Rises with the time of submission.
  int64_t order = 0;
  v1::Job job;
  v1::JobDefinition definition;
};

// A change to a job is on disk when its call returns. A line of a log may be lost to a power cut.
// Thread-safe.
class JobStore {
 public:
  static absl::StatusOr<std::unique_ptr<JobStore>> Open(const Path& path);
  ~JobStore();

  // Sets the record's order. `key` must be new.
  absl::Status Insert(const std::string& key, JobRecord& record);
  absl::Status Update(const JobRecord& record);
  absl::Status Delete(const std::string& id);

  // By a name as `JobName` describes it.
  absl::StatusOr<JobRecord> Find(const std::string& name);
  absl::StatusOr<std::optional<JobRecord>> FindByKey(const std::string& key);
  // Those that are queued or running.
  absl::StatusOr<std::vector<JobRecord>> Unfinished();
  // Newest first. A limit of zero means all.
  absl::StatusOr<std::vector<v1::Job>> List(int limit);
  absl::StatusOr<bool> UsesBlob(const std::string& blob);

  absl::Status AddEvent(const std::string& id, const std::string& text);
  absl::StatusOr<std::vector<v1::Event>> Events(const std::string& id, int64_t after, int limit);

 private:
  JobStore();

  // Runs `body` under the lock, and turns what SQLite throws into a status.
  template <class Body>
  auto Run(Body body) -> decltype(body(std::declval<SQLite::Database&>()));

  absl::Mutex mutex_;
  std::unique_ptr<SQLite::Database> database_ ABSL_PT_GUARDED_BY(mutex_);
};

}  // namespace mlctl
