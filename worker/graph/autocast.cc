#include "worker/graph/autocast.h"

#include <ATen/autocast_mode.h>

namespace mlctl {

Autocast::Autocast(std::optional<c10::ScalarType> dtype) : enabled_(dtype.has_value()) {
  if (!enabled_) return;
  // The cache knows a weight by its address, and a snapshot changes where it lies.
  at::autocast::set_autocast_cache_enabled(false);
  at::autocast::set_autocast_dtype(at::kCPU, *dtype);
  at::autocast::set_autocast_enabled(at::kCPU, true);
}

Autocast::~Autocast() {
  if (enabled_) at::autocast::set_autocast_enabled(at::kCPU, false);
}

}  // namespace mlctl
