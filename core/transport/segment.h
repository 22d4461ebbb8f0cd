#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/os/file.h"

namespace mlctl {

// Memory that a link can share. It is a memfd, so it has no name, does not count against /dev/shm, and
// is freed with the last process that maps it. Who may touch its bytes when is for the protocol to say.
class Segment {
 public:
  // Zeros, reserved now so that running out is an error here and not a signal later. Without an id it
  // takes one that is unique in this process.
  static absl::StatusOr<std::shared_ptr<Segment>> Create(int64_t size, int64_t id = 0);

  // Maps another process's segment.
  static absl::StatusOr<std::shared_ptr<Segment>> Map(Fd fd, int64_t size, int64_t id, bool writable);

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  int64_t id() const { return id_; }
  const Fd& fd() const { return fd_; }
  char* data() const { return data_; }
  int64_t size() const { return size_; }
  std::string_view bytes() const { return {data_, static_cast<size_t>(size_)}; }

 private:
  Segment(int64_t id, Fd fd, char* data, int64_t size) : id_(id), fd_(std::move(fd)), data_(data), size_(size) {}

  int64_t id_;
  Fd fd_;
  char* data_;
  int64_t size_;
};

}  // namespace mlctl
