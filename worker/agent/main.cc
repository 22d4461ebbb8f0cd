// mlctl-worker: offers a machine's slots to a coordinator.
#include <CLI/CLI.hpp>

#include "core/os/machine.h"
#include "core/os/program.h"
#include "worker/agent/agent.h"

int main(int argc, char** argv) {
  mlctl::AgentOptions options;
  options.name = mlctl::HostName();
  options.threads = mlctl::DefaultThreads();
  options.cache_folder = mlctl::UserCacheFolder() / "blobs";
  std::string transport = "auto";
  CLI::App app("Runs a coordinator's tasks on this machine. SIGTERM drains it.", "mlctl-worker");
  app.set_version_flag("--version", std::string(mlctl::Version()));
  app.add_option("--config", options.config, "The worker.yaml that the coordinator wrote")->required();
  app.add_option("--coordinator", options.coordinator, "HOST:PORT, in place of the address in that file");
  app.add_option("--slots", options.slots, "Executors to run [cores / threads]")->check(CLI::Range(1, 1024));
  app.add_option("--threads", options.threads, "Threads of each slot")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  app.add_option("--name", options.name, "Its name in `mlctl workers`")->capture_default_str();
  app.add_option("--transport", transport, "auto shares memory with a coordinator on this machine; socket never does")
      ->check(CLI::IsMember({"auto", "socket"}))
      ->capture_default_str();
  app.add_option("--cache-dir", options.cache_folder, "Where models and data are kept")->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  options.shared_memory = transport == "auto";
  if (options.slots == 0) options.slots = std::max(1, mlctl::UsableCores() / options.threads);
  return mlctl::RunProgram("mlctl-worker", [&] {
    mlctl::SetUpService();
    return mlctl::RunAgent(options);
  });
}
