#pragma once

#include <memory>
#include <vector>

#include "core/files/safetensors.h"
#include "core/transport/segment.h"

namespace mlctl {

// A copy of a job's tensors, in memory that is used again for as long as they fit. Not thread-safe.
class StateCopy {
 public:
  absl::Status Reserve(const std::vector<TensorView>& live);
  absl::Status Take(const std::vector<TensorView>& live);

  const std::vector<TensorView>& tensors() const { return tensors_; }

 private:
  std::shared_ptr<Segment> memory_;
  std::vector<TensorView> tensors_;
};

}  // namespace mlctl
