#pragma once

#include <memory>

#include "coordinator/running/job_queue.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace mlctl {

// The `JobService` of job_service.proto. Its callers have shown their token already.
std::unique_ptr<grpc::Service> MakeJobService(const StateFolder& state, JobQueue& queue);

}  // namespace mlctl
