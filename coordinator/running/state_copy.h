#pragma once

#include <memory>
#include <vector>

#include "core/files/safetensors.h"
#include "core/transport/segment.h"

namespace mlctl {

// A copy of a job's tensors, in memory that is reserved the first time and then used again. It is always
// given the same tensors. Not thread-safe.
class StateCopy {
 public:
  absl::Status Reserve(const std::vector<TensorView>& live);
  absl::Status Take(const std::vector<TensorView>& live);
  void PutBack(const std::vector<TensorView>& live) const;

  const std::vector<TensorView>& tensors() const { return tensors_; }

 private:
  std::shared_ptr<Segment> memory_;
  std::vector<TensorView> tensors_;
};

}  // namespace mlctl
