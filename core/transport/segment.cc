#include "core/transport/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "absl/strings/str_cat.h"

namespace mlctl {
namespace {

absl::Status NoMemory(int64_t size) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot reserve ", size, " bytes of memory"));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Segment>> Segment::Create(int64_t size, int64_t id) {
  static std::atomic<int64_t> last_id = 0;
  Fd fd(memfd_create("mlctl", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // Sealed, or a peer could shrink it and have this process fault.
  if (!fd || TEMP_FAILURE_RETRY(fallocate(fd.get(), 0, 0, size)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return NoMemory(size);
  }
  return Map(std::move(fd), size, id != 0 ? id : ++last_id, /*writable=*/true);
}

absl::StatusOr<std::shared_ptr<Segment>> Segment::Map(Fd fd, int64_t size, int64_t id, bool writable) {
  void* data = mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED | MAP_POPULATE, fd.get(), 0);
  if (data == MAP_FAILED) return NoMemory(size);
  return std::shared_ptr<Segment>(new Segment(id, std::move(fd), static_cast<char*>(data), size));
}

Segment::~Segment() { munmap(data_, size_); }

}  // namespace mlctl
