#include "core/transport/local_link.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "core/os/secret.h"
#include "core/transport/limits.h"

namespace mlctl {
namespace {

// A peer that leaves the socket's buffer full for this long is frozen.
constexpr timeval kSendTimeout = {.tv_sec = 5, .tv_usec = 0};

// A message of one buffer, with room for one descriptor.
struct Envelope {
  Envelope(void* data, size_t size) : buffer{.iov_base = data, .iov_len = size} {
    message.msg_iov = &buffer;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }

  iovec buffer;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{};
};

class LocalLink final : public Link {
 public:
  LocalLink(End end, Fd socket) : Link(end), socket_(std::move(socket)) {
    setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &kSendTimeout, sizeof kSendTimeout);
  }

  void Send(v1::Frame frame) override { Write(frame, -1); }
  void Publish(std::shared_ptr<Segment> /*segment*/) override {}
  void Close() override { shutdown(socket_.get(), SHUT_RDWR); }
  bool shares_memory() const override { return true; }

 protected:
  void Offer(v1::Frame frame, const Segment& segment) override { Write(frame, segment.fd().get()); }

  absl::Status Read(v1::Frame& frame, Fd& attached) override {
    uint32_t size = 0;
    RETURN_IF_ERROR(ReadExactly(reinterpret_cast<char*>(&size), sizeof size, attached));
    if (size > kMaxMessageBytes) return absl::InvalidArgumentError("a frame is over the size limit");
    received_.resize(size);
    RETURN_IF_ERROR(ReadExactly(received_.data(), size, attached));
    return frame.ParseFromString(received_) ? absl::OkStatus() : absl::InvalidArgumentError("a frame is malformed");
  }

 private:
  void Write(const v1::Frame& frame, int attached) {
    const auto size = static_cast<uint32_t>(frame.ByteSizeLong());
    std::string bytes(reinterpret_cast<const char*>(&size), sizeof size);
    if (!frame.AppendToString(&bytes)) Close();
    const std::scoped_lock lock(write_mutex_);
    for (size_t done = 0; done < bytes.size();) {
      Envelope envelope(&bytes[done], bytes.size() - done);
      if (attached >= 0 && done == 0) {
        cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
        header->cmsg_len = CMSG_LEN(sizeof attached);
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        std::memcpy(CMSG_DATA(header), &attached, sizeof attached);
      } else {
        envelope.message.msg_controllen = 0;
      }
      const ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(socket_.get(), &envelope.message, MSG_NOSIGNAL));
      if (sent < 0) {
        Close();
        return;
      }
      done += sent;
    }
  }

  absl::Status ReadExactly(char* data, size_t size, Fd& attached) {
    for (size_t done = 0; done < size;) {
      Envelope envelope(data + done, size - done);
      const ssize_t got = TEMP_FAILURE_RETRY(recvmsg(socket_.get(), &envelope.message, MSG_CMSG_CLOEXEC));
      if (got <= 0) return absl::UnavailableError("the connection closed");
      if (const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message); header && header->cmsg_type == SCM_RIGHTS) {
        int fd = -1;
        std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
        attached = Fd(fd);
      }
      done += got;
    }
    return absl::OkStatus();
  }

  Fd socket_;
  std::mutex write_mutex_;
  std::string received_;
};

// Makes a socket, and binds or connects it to an abstract name.
absl::StatusOr<Fd> OpenSocket(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!fd ||
      attach(fd.get(), reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length) != 0) {
    return FileError("open the socket", name);
  }
  return fd;
}

// An abstract socket has no permissions of its own.
bool IsOurUser(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Link>> ConnectLocally(const std::string& name) {
  ASSIGN_OR_RETURN(Fd socket, OpenSocket(name, connect));
  if (!IsOurUser(socket)) return absl::PermissionDeniedError("the coordinator runs as another user");
  return std::make_shared<LocalLink>(Link::End::kExecutor, std::move(socket));
}

absl::StatusOr<LocalListener> LocalListener::Open() {
  std::string name = "mlctl-" + RandomHex(16);
  ASSIGN_OR_RETURN(Fd socket, OpenSocket(name, bind));
  if (listen(socket.get(), SOMAXCONN) != 0) return FileError("listen on", name);
  return LocalListener(std::move(name), std::move(socket));
}

std::shared_ptr<Link> LocalListener::Accept() const {
  while (true) {
    Fd socket(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) {
      if (errno == EINVAL) return nullptr;
      absl::SleepFor(absl::Milliseconds(10));  // Out of descriptors, perhaps.
    } else if (IsOurUser(socket)) {
      return std::make_shared<LocalLink>(Link::End::kCoordinator, std::move(socket));
    }
  }
}

void LocalListener::Close() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace mlctl
