#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/running/job_queue.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace mlctl {

// Serves /metrics for as long as it lives. Values are read when they are scraped, so a step pays
// nothing for them, and a job's series go when it ends.
class PrometheusEndpoint {
 public:
  static absl::StatusOr<PrometheusEndpoint> Start(const std::string& address, JobQueue& queue);

  int port() const;

 private:
  std::shared_ptr<prometheus::Collectable> collector_;
  std::shared_ptr<prometheus::Exposer> exposer_;
};

}  // namespace mlctl
