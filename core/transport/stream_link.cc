#include "core/transport/stream_link.h"

namespace mlctl {

StreamLink::StreamLink(End end, Stream stream, size_t chunk_bytes)
    : Link(end), stream_(std::move(stream)), chunk_bytes_(chunk_bytes), writer_([this] { WriteUntilClosed(); }) {}

void StreamLink::Close() {
  const std::scoped_lock lock(queue_mutex_);
  if (!std::exchange(closed_, true)) stream_.cancel();
  queue_.clear();
  queued_.notify_one();
}

void StreamLink::Detach() {
  Close();
  if (writer_.joinable()) writer_.join();
}

absl::Status StreamLink::Read(v1::Frame& frame, Fd& /*attached*/) {
  return stream_.read(&frame) ? absl::OkStatus() : absl::UnavailableError("the connection closed");
}

void StreamLink::Enqueue(Item item) {
  const std::scoped_lock lock(queue_mutex_);
  if (!closed_) queue_.push_back(std::move(item));
  queued_.notify_one();
}

void StreamLink::WriteUntilClosed() {
  while (true) {
    Item item;
    {
      std::unique_lock lock(queue_mutex_);
      queued_.wait(lock, [&] { return closed_ || !queue_.empty(); });
      if (closed_) return;
      item = std::move(queue_.front());
      queue_.pop_front();
    }
    if (!Write(item)) Close();
  }
}

bool StreamLink::Write(const Item& item) const {
  if (const auto* frame = std::get_if<v1::Frame>(&item)) return stream_.write(*frame);
  const Segment& segment = *std::get<std::shared_ptr<Segment>>(item);
  v1::Frame frame;
  v1::Chunk& chunk = *frame.mutable_chunk();
  chunk.set_segment(segment.id());
  const auto write = [&](std::string_view bytes) {
    chunk.set_offset(bytes.data() - segment.data());
    chunk.set_data(bytes);
    return stream_.write(frame) ? absl::OkStatus() : absl::CancelledError();
  };
  return ForEachChunk(segment.bytes(), write, chunk_bytes_).ok();
}

}  // namespace mlctl
