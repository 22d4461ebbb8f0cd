#pragma once

#include <memory>
#include <string>

#include "coordinator/running/fleet.h"
#include "core/files/blob_store.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace mlctl {

// The `WorkerService` of worker_service.proto. Its callers have shown their token already.
std::unique_ptr<grpc::Service> MakeWorkerService(const BlobStore& blobs, Fleet& fleet, const std::string& local_socket);

}  // namespace mlctl
