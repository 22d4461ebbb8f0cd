#include "coordinator/serving/local_server.h"

#include <future>
#include <list>

namespace mlctl {

LocalServer::LocalServer(LocalListener listener, Fleet& fleet)
    : listener_(std::move(listener)), fleet_(fleet), acceptor_([this] { AcceptUntilClosed(); }) {}

LocalServer::~LocalServer() {
  listener_.Close();
  acceptor_.join();
}

void LocalServer::AcceptUntilClosed() {
  struct Served {
    // Weak, so that an executor's segments go when it does.
    std::weak_ptr<Link> link;
    std::future<void> done;
  };
  std::list<Served> served;
  while (std::shared_ptr<Link> link = listener_.Accept()) {
    served.remove_if([](const Served& one) { return one.link.expired(); });
    served.emplace_back().link = link;
    served.back().done = std::async(std::launch::async, [this, link = std::move(link)]() mutable {
      fleet_.Serve(link).IgnoreError();
      std::exchange(link, nullptr)->Close();
    });
  }
  for (const Served& one : served) {
    if (const std::shared_ptr<Link> link = one.link.lock()) link->Close();
  }
}

}  // namespace mlctl
