#pragma once

#include <thread>

#include "coordinator/running/fleet.h"
#include "core/transport/local_link.h"

namespace mlctl {

// Serves the executors of this machine, a thread each, until it is destroyed.
class LocalServer {
 public:
  LocalServer(LocalListener listener, Fleet& fleet);
  ~LocalServer();

  const std::string& socket_name() const { return listener_.name(); }

 private:
  void AcceptUntilClosed();

  const LocalListener listener_;
  Fleet& fleet_;
  std::thread acceptor_;
};

}  // namespace mlctl
