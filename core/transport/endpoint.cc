#include "core/transport/endpoint.h"

#include <yaml-cpp/yaml.h>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace mlctl {
namespace {

constexpr int64_t kMaxFileBytes = 1 << 20;

}  // namespace

absl::StatusOr<Endpoint> Endpoint::Load(const Path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxFileBytes));
  try {
    const YAML::Node file = YAML::Load(text);
    return Endpoint{.address = file["address"].as<std::string>(),
                    .token = file["token"].as<std::string>(),
                    .certificate = file["certificate"].as<std::string>(""),
                    .server_name = file["server_name"].as<std::string>(std::string(kOwnCertificateName))};
  } catch (const YAML::Exception&) {
    return absl::InvalidArgumentError(absl::StrCat(
        path.string(), " has no address and token; use the client.yaml or worker.yaml that the coordinator wrote"));
  }
}

absl::Status Endpoint::Save(const Path& path) const {
  YAML::Emitter out;
  out << YAML::BeginMap << "address" << YAML::DoubleQuoted << address << "token" << YAML::DoubleQuoted << token;
  if (!certificate.empty()) out << "server_name" << server_name << "certificate" << YAML::Literal << certificate;
  out << YAML::EndMap << YAML::Newline;
  // A coordinator must be able to start on a full disk, so that jobs can be deleted from it.
  if (ReadFile(path, kMaxFileBytes).value_or("") == out.c_str()) return absl::OkStatus();
  return WriteFile(path, out.c_str(), 0600);
}

std::string_view HostOf(std::string_view address) { return address.substr(0, address.rfind(':')); }

bool IsLoopback(std::string_view address) {
  const std::string_view host = HostOf(address);
  return host == "127.0.0.1" || host == "[::1]" || host == "localhost";
}

}  // namespace mlctl
