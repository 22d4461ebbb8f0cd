#include "core/transport/rpc.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
namespace mlctl {
namespace {

constexpr int kPingEveryMs = 5'000;
constexpr int kPingTimeoutMs = 15'000;
constexpr int kReconnectMs = 200;
constexpr size_t kMaxStatusBytes = 2'000;

}  // namespace

std::vector<std::pair<std::string, int>> SharedChannelArguments() {
  return {
      {GRPC_ARG_KEEPALIVE_TIME_MS, kPingEveryMs},
      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs},
      {"grpc.http2.ping_timeout_ms", kPingTimeoutMs},
      {GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1},
      // A stream is quiet for as long as a step takes, and its pings must not count against it.
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
  };
}

std::string Authorization(std::string_view token) { return absl::StrCat("Bearer ", token); }

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

grpc::Status ToGrpc(const absl::Status& status) {
  // The message travels as a header, escaped, and a client drops headers of over 8 KiB.
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message().substr(0, kMaxStatusBytes))};
}

absl::StatusOr<Connection> Connection::Open(const Endpoint& endpoint) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : SharedChannelArguments()) arguments.SetInt(name, value);
  // A list of jobs may be long, and a coordinator is trusted.
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, kReconnectMs);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, kReconnectMs);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  if (IsLoopback(endpoint.address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);

  std::shared_ptr<grpc::ChannelCredentials> credentials;
  if (!endpoint.certificate.empty()) {
    grpc::SslCredentialsOptions options;
    options.pem_root_certs = endpoint.certificate;
    credentials = grpc::SslCredentials(options);
    arguments.SetSslTargetNameOverride(endpoint.server_name);
  } else if (IsLoopback(endpoint.address)) {
    credentials = grpc::InsecureChannelCredentials();
  } else {
    return absl::InvalidArgumentError(
        absl::StrCat(endpoint.address, " is not on loopback, and the config file has no certificate for it; start the ",
                     "coordinator with --listen on that address, and use the file that it then writes"));
  }
  Connection connection;
  connection.endpoint_ = endpoint;
  connection.channel_ = grpc::CreateCustomChannel("dns:///" + endpoint.address, credentials, arguments);
  return connection;
}

std::unique_ptr<grpc::ClientContext> Connection::NewContext(absl::Duration timeout) const {
  auto context = std::make_unique<grpc::ClientContext>();
  context->AddMetadata("authorization", Authorization(endpoint_.token));
  if (timeout != absl::InfiniteDuration()) context->set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  return context;
}

}  // namespace mlctl
