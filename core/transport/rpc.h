// How every gRPC channel and server here is set up, and how statuses cross the edge.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/transport/endpoint.h"

namespace mlctl {

// The channel arguments that both ends must agree on, which are those of keepalive.
std::vector<std::pair<std::string, int>> SharedChannelArguments();

// The `authorization` header that carries a token.
std::string Authorization(std::string_view token);

absl::Status FromGrpc(const grpc::Status& status);
grpc::Status ToGrpc(const absl::Status& status);

// A connection of its own to the coordinator. Thread-safe.
class Connection {
 public:
  // Refuses to send a token off this machine without TLS.
  static absl::StatusOr<Connection> Open(const Endpoint& endpoint);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  const std::string& address() const { return endpoint_.address; }

  // For one call, with the token.
  std::unique_ptr<grpc::ClientContext> NewContext(absl::Duration timeout = absl::InfiniteDuration()) const;

 private:
  Endpoint endpoint_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace mlctl
