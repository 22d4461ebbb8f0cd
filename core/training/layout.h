// Where each tensor that training changes lies in a snapshot.
#pragma once

#include <cstdint>
#include <vector>

#include "core/files/package.h"

namespace mlctl {

// The flat vector's unit of work. Shards own whole tiles and norms are added tile by tile, so the
// number of shards changes no bit.
inline constexpr int64_t kTileElements = 4096;
inline constexpr int64_t kTileBytes = kTileElements * sizeof(float);

// A snapshot is the flat vector of trained parameters, padded with zeros to whole tiles, and then the
// buffers that training writes. A task's output has the same layout, with the gradient for the vector.
struct Layout {
  struct Entry {
    // An index into the package's tensors.
    int tensor;
    int64_t offset;
  };

  explicit Layout(const Package& package);

  int64_t flat_bytes() const { return tiles * kTileBytes; }

  std::vector<Entry> trained;
  std::vector<Entry> buffers;
  // Without the padding.
  int64_t trained_elements = 0;
  int64_t tiles = 0;
  int64_t snapshot_bytes = 0;
};

}  // namespace mlctl
