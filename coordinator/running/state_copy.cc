#include "coordinator/running/state_copy.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "absl/status/status_macros.h"
#include "core/os/machine.h"

namespace mlctl {
namespace {

constexpr int64_t kBytesPerThread = 16 << 20;

// Training waits for this, and one core cannot fill the memory bus.
void Copy(const std::vector<TensorView>& from, const std::vector<TensorView>& to, int64_t bytes) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < from.size(); i = next++) {
      std::ranges::copy(from[i].bytes, const_cast<char*>(to[i].bytes.data()));
    }
  };
  std::vector<std::jthread> helpers(std::min<int64_t>(bytes / kBytesPerThread, UsableCores() - 1));
  for (std::jthread& helper : helpers) helper = std::jthread(work);
  work();
}

}  // namespace

absl::Status StateCopy::Reserve(const std::vector<TensorView>& live) {
  int64_t bytes = 0;
  for (const TensorView& tensor : live) bytes += std::ssize(tensor.bytes);
  if (!memory_ || memory_->size() < bytes) {
    memory_.reset();
    ASSIGN_OR_RETURN(memory_, Segment::Create(bytes));
  }
  tensors_ = live;
  std::string_view rest = memory_->bytes();
  for (TensorView& tensor : tensors_) {
    tensor.bytes = rest.substr(0, tensor.bytes.size());
    rest.remove_prefix(tensor.bytes.size());
  }
  return absl::OkStatus();
}

absl::Status StateCopy::Take(const std::vector<TensorView>& live) {
  RETURN_IF_ERROR(Reserve(live));
  Copy(live, tensors_, memory_->size());
  return absl::OkStatus();
}

}  // namespace mlctl
