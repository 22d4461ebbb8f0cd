// A worker's stream to the coordinator.
#pragma once

#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "core/os/process.h"
#include "core/transport/rpc.h"
#include "mlctl/v1/worker_service.grpc.pb.h"

namespace mlctl {

// A thread of its own joins and reads, so that the agent can wait for orders, signals and its children
// at once. For use by one thread.
class Session {
 public:
  struct News {
    std::vector<v1::JoinResponse> orders;
    // Why the session has ended, once it has.
    std::optional<absl::Status> end;
  };

  Session(const Connection& connection, const v1::JoinRequest::Offer& offer);
  ~Session();

  // Readable while there is news.
  int fd() const { return wakeup_.fd(); }
  News TakeNews();

  // Does nothing outside the session.
  void Send(const v1::JoinRequest& request);

 private:
  void Read(const v1::JoinRequest& offer);

  const std::unique_ptr<v1::WorkerService::Stub> stub_;
  const std::unique_ptr<grpc::ClientContext> context_;
  Wakeup wakeup_;
  absl::Mutex mutex_;
  // Set while the stream is open.
  grpc::ClientReaderWriter<v1::JoinRequest, v1::JoinResponse>* stream_ ABSL_GUARDED_BY(mutex_) = nullptr;
  News news_ ABSL_GUARDED_BY(mutex_);
  std::thread reader_;
};

}  // namespace mlctl
