#include "coordinator/storage/job_store.h"

#include <SQLiteCpp/SQLiteCpp.h>
#include <SQLiteCpp/VariadicBind.h>
#include <fcntl.h>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/spec/durations.h"
#include "core/spec/resolve.h"

namespace mlctl {
namespace {

constexpr int kSchemaVersion = 1;

// `job` and `definition` are serialized messages. The other columns repeat what is looked up.
constexpr const char* kSchema = R"sql(
  CREATE TABLE jobs (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    key TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    ended INTEGER NOT NULL,
    job BLOB NOT NULL,
    definition BLOB NOT NULL);
  CREATE INDEX jobs_by_name ON jobs (name);
  CREATE TABLE blobs (
    blob TEXT NOT NULL,
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    PRIMARY KEY (blob, job)) WITHOUT ROWID;
  CREATE INDEX blobs_by_job ON blobs (job);
  CREATE TABLE events (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    unix_micros INTEGER NOT NULL,
    text TEXT NOT NULL);
  CREATE INDEX events_by_job ON events (job);
)sql";

template <class... Values>
SQLite::Statement Prepare(SQLite::Database& database, const std::string& sql, const Values&... values) {
  SQLite::Statement statement(database, sql);
  if constexpr (sizeof...(values) > 0) SQLite::bind(statement, values...);
  return statement;
}

void BindMessage(SQLite::Statement& statement, const char* name, const google::protobuf::Message& message) {
  const std::string bytes = message.SerializeAsString();
  statement.bind(name, bytes.data(), static_cast<int>(bytes.size()));
}

void ReadMessage(const SQLite::Column& column, google::protobuf::Message& message) {
  if (!message.ParseFromArray(column.getBlob(), column.getBytes())) throw SQLite::Exception("a job's row is damaged");
}

// Binds what an insert and an update share, and runs the statement.
void Write(SQLite::Statement& statement, const JobRecord& record) {
  statement.bind(":id", record.job.id());
  statement.bind(":name", record.job.name());
  statement.bind(":ended", HasEnded(record.job.state()) ? 1 : 0);
  BindMessage(statement, ":job", record.job);
  BindMessage(statement, ":definition", record.definition);
  statement.exec();
}

template <class... Values>
std::vector<JobRecord> Select(SQLite::Database& database, std::string_view condition, const Values&... values) {
  SQLite::Statement rows =
      Prepare(database, absl::StrCat("SELECT sequence, job, definition FROM jobs WHERE ", condition), values...);
  std::vector<JobRecord> records;
  while (rows.executeStep()) {
    JobRecord& record = records.emplace_back();
    record.order = rows.getColumn(0).getInt64();
    ReadMessage(rows.getColumn(1), record.job);
    ReadMessage(rows.getColumn(2), record.definition);
  }
  return records;
}

}  // namespace

JobStore::JobStore() = default;
JobStore::~JobStore() = default;

template <class Body>
auto JobStore::Run(Body body) -> decltype(body(std::declval<SQLite::Database&>())) {
  const absl::MutexLock lock(mutex_);
  try {
    return body(*database_);
  } catch (const SQLite::Exception& error) {
    return absl::InternalError(absl::StrCat("the job database failed: ", error.what()));
  }
}

absl::StatusOr<std::unique_ptr<JobStore>> JobStore::Open(const Path& path) {
  // SQLite would let anyone read it, and gives its log the same mode.
  RETURN_IF_ERROR(OpenFile(path, O_RDWR | O_CREAT, 0600).status());
  std::unique_ptr<JobStore> store(new JobStore);
  try {
    auto database = std::make_unique<SQLite::Database>(path.string(), SQLite::OPEN_READWRITE | SQLite::OPEN_CREATE);
    // With an exclusive lock the log needs no shared memory, which network file systems lack.
    database->exec("PRAGMA locking_mode = EXCLUSIVE");
    const int version = database->execAndGet("PRAGMA user_version").getInt();
    if (version > kSchemaVersion) {
      return absl::FailedPreconditionError(absl::StrCat(path.string(), " has schema version ", version,
                                                        ", and this mlctl reads version ", kSchemaVersion,
                                                        "; upgrade mlctl"));
    }
    database->exec("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON");
    if (version == 0)
      database->exec(absl::StrCat("BEGIN;", kSchema, "PRAGMA user_version = ", kSchemaVersion, "; COMMIT"));
    store->database_ = std::move(database);
  } catch (const SQLite::Exception& error) {
    return absl::InternalError(absl::StrCat("cannot open ", path.string(), ": ", error.what()));
  }
  return store;
}

absl::Status JobStore::Insert(const std::string& key, JobRecord& record) {
  return Run([&](SQLite::Database& database) {
    SQLite::Transaction transaction(database);
    SQLite::Statement insert = Prepare(
        database,
        "INSERT INTO jobs (key, id, name, ended, job, definition) VALUES (?, :id, :name, :ended, :job, :definition)",
        key);
    Write(insert, record);
    record.order = database.getLastInsertRowid();
    for (const std::string& blob : BlobsOf(record.definition)) {
      Prepare(database, "INSERT INTO blobs VALUES (?, ?)", blob, record.job.id()).exec();
    }
    transaction.commit();
    return absl::OkStatus();
  });
}

absl::Status JobStore::Update(const JobRecord& record) {
  return Run([&](SQLite::Database& database) {
    SQLite::Statement update(
        database, "UPDATE jobs SET name = :name, ended = :ended, job = :job, definition = :definition WHERE id = :id");
    Write(update, record);
    return absl::OkStatus();
  });
}

absl::Status JobStore::Delete(const std::string& id) {
  return Run([&](SQLite::Database& database) {
    Prepare(database, "DELETE FROM jobs WHERE id = ?", id).exec();
    return absl::OkStatus();
  });
}

absl::StatusOr<JobRecord> JobStore::Find(const std::string& name) {
  return Run([&](SQLite::Database& database) -> absl::StatusOr<JobRecord> {
    std::vector<JobRecord> found = Select(database, "id = ?", name);
    if (found.empty()) found = Select(database, "name = ? ORDER BY sequence DESC LIMIT 1", name);
    // Ids are in hex, so all that start with a prefix sort before the prefix and a "g".
    if (found.empty() && !name.empty()) found = Select(database, "id >= ? AND id < ? LIMIT 2", name, name + "g");
    if (found.empty()) return absl::NotFoundError(absl::StrCat("there is no job '", name, "'; see `mlctl list`"));
    if (found.size() > 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("'", name, "' starts several ids, such as ", found[0].job.id(), " and ", found[1].job.id()));
    }
    return std::move(found[0]);
  });
}

absl::StatusOr<std::optional<JobRecord>> JobStore::FindByKey(const std::string& key) {
  return Run([&](SQLite::Database& database) -> absl::StatusOr<std::optional<JobRecord>> {
    std::vector<JobRecord> found = Select(database, "key = ?", key);
    return found.empty() ? std::nullopt : std::optional(std::move(found[0]));
  });
}

absl::StatusOr<std::vector<JobRecord>> JobStore::Unfinished() {
  return Run([](SQLite::Database& database) -> absl::StatusOr<std::vector<JobRecord>> {
    return Select(database, "NOT ended");
  });
}

absl::StatusOr<std::vector<v1::Job>> JobStore::List(int limit) {
  return Run([&](SQLite::Database& database) -> absl::StatusOr<std::vector<v1::Job>> {
    SQLite::Statement rows =
        Prepare(database, "SELECT job FROM jobs ORDER BY sequence DESC LIMIT ?", limit > 0 ? limit : -1);
    std::vector<v1::Job> jobs;
    while (rows.executeStep()) ReadMessage(rows.getColumn(0), jobs.emplace_back());
    return jobs;
  });
}

absl::StatusOr<bool> JobStore::UsesBlob(const std::string& blob) {
  return Run([&](SQLite::Database& database) -> absl::StatusOr<bool> {
    return Prepare(database, "SELECT 1 FROM blobs WHERE blob = ? LIMIT 1", blob).executeStep();
  });
}

absl::Status JobStore::AddEvent(const std::string& id, const std::string& text) {
  return Run([&](SQLite::Database& database) {
    // Training threads log, and should not wait for the disk.
    database.exec("PRAGMA synchronous = NORMAL");
    const absl::Cleanup restore = [&] { database.tryExec("PRAGMA synchronous = FULL"); };
    Prepare(database, "INSERT INTO events (job, unix_micros, text) VALUES (?, ?, ?)", id,
            absl::ToUnixMicros(absl::Now()), text)
        .exec();
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<v1::Event>> JobStore::Events(const std::string& id, int64_t after, int limit) {
  return Run([&](SQLite::Database& database) -> absl::StatusOr<std::vector<v1::Event>> {
    SQLite::Statement rows = Prepare(
        database,
        "SELECT sequence, unix_micros, text FROM events WHERE job = ? AND sequence > ? ORDER BY sequence LIMIT ?", id,
        after, limit);
    std::vector<v1::Event> events;
    while (rows.executeStep()) {
      v1::Event& event = events.emplace_back();
      event.set_sequence(rows.getColumn(0).getInt64());
      *event.mutable_time() = ToProto(absl::FromUnixMicros(rows.getColumn(1).getInt64()));
      event.set_text(rows.getColumn(2).getString());
    }
    return events;
  });
}

}  // namespace mlctl
