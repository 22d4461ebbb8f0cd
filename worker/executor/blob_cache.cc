#include "worker/executor/blob_cache.h"

#include "core/files/blob_store.h"
#include "mlctl/v1/worker_service.grpc.pb.h"
#include "worker/setup.h"

namespace mlctl {
namespace {

constexpr absl::Duration kKeepUnused = absl::Hours(7 * 24);
constexpr const char* kLockName = "download.lock";

absl::Status Download(const v1::ExecutorSetup& setup, const std::string& blob, const BlobStore& cache) {
  ASSIGN_OR_RETURN(const Connection connection, ConnectToCoordinator(setup.config(), setup.coordinator()));
  ASSIGN_OR_RETURN(BlobWriter writer, cache.Write(blob));
  v1::DownloadBlobRequest request;
  request.set_blob(blob);
  const auto stub = v1::WorkerService::NewStub(connection.channel());
  const auto context = connection.NewContext();
  const auto reader = stub->DownloadBlob(context.get(), request);
  for (v1::DownloadBlobResponse piece; reader->Read(&piece);) RETURN_IF_ERROR(writer.Append(piece.data()));
  RETURN_IF_ERROR(FromGrpc(reader->Finish()));
  return writer.Commit();
}

}  // namespace

absl::StatusOr<Path> FetchBlob(const v1::ExecutorSetup& setup, const std::string& blob) {
  if (const Path folder = setup.welcome().blob_folder(); !folder.empty()) {
    if (const BlobStore theirs(folder); theirs.Claim(blob)) return theirs.PathOf(blob);
  }
  ASSIGN_OR_RETURN(const BlobStore cache, BlobStore::Open(setup.cache_folder()));
  if (cache.Claim(blob)) return cache.PathOf(blob);
  ASSIGN_OR_RETURN(const Fd lock, LockFile(cache.folder() / kLockName, /*wait=*/true));
  if (!cache.Claim(blob)) {
    AtomicFile::RemoveLeftovers(cache.folder());
    cache.RemoveUnused(kKeepUnused, [](const std::string& name) { return name == kLockName; });
    RETURN_IF_ERROR(Download(setup, blob, cache));
  }
  return cache.PathOf(blob);
}

}  // namespace mlctl
