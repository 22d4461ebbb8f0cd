#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/status/status_macros.h"
#include "core/files/safetensors.h"
#include "core/transport/segment.h"

namespace mlctl {

// A copy of a job's tensors, in memory that is reserved the first time and then used again. It is always
// given the same tensors. Not thread-safe.
class StateCopy {
 public:
  absl::Status Reserve(const std::vector<TensorView>& live) {
    if (memory_) return absl::OkStatus();
    int64_t bytes = 0;
    for (const TensorView& tensor : live) bytes += std::ssize(tensor.bytes);
    ASSIGN_OR_RETURN(memory_, Segment::Create(bytes));
    return absl::OkStatus();
  }

  absl::Status Take(std::vector<TensorView> live) {
    RETURN_IF_ERROR(Reserve(live));
    tensors_ = std::move(live);
    char* next = memory_->data();
    for (TensorView& tensor : tensors_) {
      std::ranges::copy(tensor.bytes, next);
      tensor.bytes = {next, tensor.bytes.size()};
      next += tensor.bytes.size();
    }
    return absl::OkStatus();
  }

  void PutBack(const std::vector<TensorView>& live) const {
    for (size_t i = 0; i < live.size(); ++i)
      std::ranges::copy(tensors_[i].bytes, const_cast<char*>(live[i].bytes.data()));
  }

  const std::vector<TensorView>& tensors() const { return tensors_; }

 private:
  std::shared_ptr<Segment> memory_;
  std::vector<TensorView> tensors_;
};

}  // namespace mlctl
