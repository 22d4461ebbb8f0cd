// Remembers each export's output with all that it read, so that Python need not start while none of
// that has changed.
#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "core/files/blob_store.h"
#include "mlctl/v1/export.pb.h"

namespace mlctl {

// Any number of processes may share one.
class ExportCache {
 public:
  static absl::StatusOr<ExportCache> Open(const Path& folder);

  const BlobStore& blobs() const { return blobs_; }

  // A new folder on the cache's file system, which the caller removes.
  absl::StatusOr<Path> MakeScratchFolder() const;

  // The entry, if all its dependencies are as they were.
  std::optional<v1::CachedExport> Find(const std::string& key) const;

  // Moves the output in. The export is not remembered if something that it read has changed since it
  // `started`, as it may have read either version.
  absl::StatusOr<v1::CachedExport> Add(const std::string& key, const Path& output, v1::ExportResponse response,
                                       absl::Time started) const;

 private:
  ExportCache(BlobStore entries, BlobStore blobs) : entries_(std::move(entries)), blobs_(std::move(blobs)) {}

  // Its files are named by the hash of the request, not of their own bytes.
  BlobStore entries_;
  BlobStore blobs_;
};

}  // namespace mlctl
