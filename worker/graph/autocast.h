#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

namespace mlctl {

// A `torch.autocast` block on this thread, for as long as it lives. With no dtype it does nothing.
class Autocast {
 public:
  explicit Autocast(std::optional<c10::ScalarType> dtype);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  bool enabled_;
};

}  // namespace mlctl
