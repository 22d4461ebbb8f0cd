// The link between two processes of one user on one machine. Frames go over a Unix socket, each after
// its length, and segments are mapped by both ends.
#pragma once

#include <memory>
#include <string>

#include "core/transport/link.h"

namespace mlctl {

// The executor's end. Fails where the name cannot be reached, as from another machine, or where it
// belongs to another user.
absl::StatusOr<std::shared_ptr<Link>> ConnectLocally(const std::string& name);

// Listens on an abstract socket with a random name. `Close` may be called from any thread.
class LocalListener {
 public:
  static absl::StatusOr<LocalListener> Open();

  const std::string& name() const { return name_; }

  // The coordinator's end of the next connection from this user. Null once the listener is closed.
  std::shared_ptr<Link> Accept() const;
  void Close() const;

 private:
  LocalListener(std::string name, Fd socket) : name_(std::move(name)), socket_(std::move(socket)) {}

  std::string name_;
  Fd socket_;
};

}  // namespace mlctl
