// The edge between gRPC's handlers and the rest.
#pragma once

#include <exception>

#include "absl/status/status.h"
#include "core/transport/rpc.h"

namespace mlctl {

// Runs a handler's body. Nothing that one call throws may end the coordinator.
template <class Body>
grpc::Status Handle(Body body) {
  try {
    return ToGrpc(body());
  } catch (const std::exception& error) {
    return ToGrpc(absl::InternalError(error.what()));
  }
}

template <class Writer, class Message>
absl::Status Write(Writer& writer, const Message& message) {
  return writer.Write(message) ? absl::OkStatus() : absl::UnavailableError("the connection closed");
}

}  // namespace mlctl
