// How large messages are.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

#include "absl/status/status.h"
#include "core/os/file.h"

namespace mlctl {

inline constexpr int kMaxMessageBytes = 16 << 20;

// Files and tensors travel in pieces of this size, which gRPC moves fastest.
inline constexpr size_t kChunkBytes = 512 << 10;

inline absl::Status ForEachChunk(std::string_view bytes, ByteSink sink, size_t chunk_bytes = kChunkBytes) {
  absl::Status status;
  for (size_t offset = 0; status.ok() && offset < bytes.size(); offset += chunk_bytes) {
    status = sink(bytes.substr(offset, chunk_bytes));
  }
  return status;
}

}  // namespace mlctl
