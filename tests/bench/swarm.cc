// Workers that speak the protocol and compute nothing, to load a coordinator with more of them than one
// machine could really run. Usage: mlctl-swarm WORKER_YAML COUNT. It runs until it is killed.
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "core/os/program.h"
#include "core/transport/stream_link.h"
#include "mlctl/v1/worker_service.grpc.pb.h"
#include "worker/setup.h"

namespace mlctl {
namespace {

// One executor's life. Every gradient is zero, and is sent as a real one would be.
void Execute(const Connection& connection, const v1::Hello& hello) {
  const auto stub = v1::WorkerService::NewStub(connection.channel());
  const auto context = connection.NewContext();
  const auto stream = stub->Exchange(context.get());
  StreamLink link(Link::End::kExecutor, StreamLink::Over(*stream, *context));
  v1::Frame answer;
  *answer.mutable_hello() = hello;
  link.Send(answer);
  for (absl::StatusOr<v1::Frame> order; (order = link.Receive()).ok(); link.Send(answer)) {
    answer.mutable_ready();
    if (!order->has_task()) continue;
    for (int i = 0; i < order->task().micro_batches(); ++i) answer.mutable_result()->add_micro_batches()->set_count(1);
    if (const auto output = link.Find(order->task().output()); output.ok()) link.Publish(*output);
  }
}

void Work(const Path& config, int index) {
  const absl::StatusOr<Connection> connection = ConnectToCoordinator(config, "");
  CHECK_OK(connection.status());
  const auto stub = v1::WorkerService::NewStub(connection->channel());
  const auto context = connection->NewContext();
  const auto session = stub->Join(context.get());
  v1::JoinRequest request;
  request.mutable_offer()->set_name(absl::StrCat("swarm-", index));
  request.mutable_offer()->set_slots(1);
  request.mutable_offer()->set_threads(1);
  request.mutable_offer()->set_version(Version());
  v1::JoinResponse order;
  CHECK(session->Write(request) && session->Read(&order)) << session->Finish().error_message();
  v1::Hello hello;
  hello.set_ticket(order.welcome().ticket());
  // Orders to stop need no action, since the executor's channel closes too.
  const std::jthread executors([&] {
    while (true) Execute(*connection, hello);
  });
  while (session->Read(&order)) {
  }
  CHECK(false) << "the session ended: " << session->Finish().error_message();
}

}  // namespace
}  // namespace mlctl

int main(int argc, char** argv) {
  CHECK_EQ(argc, 3) << "usage: mlctl-swarm WORKER_YAML COUNT";
  mlctl::SetUpService();
  std::vector<std::jthread> workers(std::stoi(argv[2]));
  for (int index = 0; std::jthread& worker : workers) worker = std::jthread(mlctl::Work, argv[1], index++);
}
