// How to reach a coordinator: what client.yaml and worker.yaml hold.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/os/file.h"

namespace mlctl {

// The name in the certificate that a coordinator makes for itself. Its peers trust that certificate
// alone, so they can reach it by any address.
inline constexpr std::string_view kOwnCertificateName = "mlctl-coordinator";

struct Endpoint {
  static absl::StatusOr<Endpoint> Load(const Path& path);
  // Only its owner can read the file.
  absl::Status Save(const Path& path) const;

  // HOST:PORT.
  std::string address;
  std::string token;
  // In PEM. Empty where the coordinator listens on loopback, without TLS.
  std::string certificate;
  // The name that the certificate must have.
  std::string server_name;
};

// The HOST of HOST:PORT.
std::string_view HostOf(std::string_view address);

// Whether HOST:PORT is one of the addresses that may go without TLS.
bool IsLoopback(std::string_view address);

}  // namespace mlctl
