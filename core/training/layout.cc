#include "core/training/layout.h"

#include "core/training/batches.h"

namespace mlctl {
namespace {

// As LibTorch's allocator aligns, since some kernels round differently on other addresses.
constexpr int64_t kAlignment = 64;

}  // namespace

Layout::Layout(const Package& package) {
  const auto& tensors = package.manifest().tensors();
  const auto place = [&](int tensor, std::vector<Entry>& entries) {
    entries.push_back({.tensor = tensor, .offset = snapshot_bytes});
    snapshot_bytes += CeilDiv(std::ssize(package.tensor(tensor).bytes), kAlignment) * kAlignment;
  };
  for (int i = 0; i < tensors.size(); ++i) {
    if (tensors[i].role() != v1::ROLE_TRAINED) continue;
    place(i, trained);
    trained_elements += std::ssize(package.tensor(i).bytes) / int64_t{sizeof(float)};
  }
  tiles = CeilDiv(snapshot_bytes, kTileBytes);
  snapshot_bytes = flat_bytes();
  for (int i = 0; i < tensors.size(); ++i) {
    if (tensors[i].role() == v1::ROLE_ACCUMULATED || tensors[i].role() == v1::ROLE_REPLACED) place(i, buffers);
  }
}

}  // namespace mlctl
