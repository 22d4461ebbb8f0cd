#include "core/training/parameter_server.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/thread_pool.h>

#include <cstring>
#include <future>
#include <numeric>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "core/checkpoint/checkpoint.h"
#include "core/training/aten.h"
#include "core/training/optimizer_state.h"
#include "core/training/shard.h"

namespace mlctl {
namespace {

using Segments = std::vector<std::shared_ptr<Segment>>;

// The tiles of one shard.
struct Range {
  at::Tensor Of(const Segment& segment) const {
    return VectorAt(segment.data() + (first * kTileBytes), tiles * kTileElements);
  }
  std::vector<at::Tensor> Of(const Segments& segments) const {
    std::vector<at::Tensor> views;
    views.reserve(segments.size());
    for (const auto& segment : segments) views.push_back(Of(*segment));
    return views;
  }
  std::vector<at::Tensor> OfSums(std::span<const StepOutputs> steps) const {
    std::vector<at::Tensor> views;
    views.reserve(steps.size());
    for (const StepOutputs& outputs : steps) views.push_back(Of(*outputs[0]));
    return views;
  }

  int64_t first;
  int64_t tiles;
};

absl::StatusOr<Segments> CreateSegments(size_t count, int64_t bytes) {
  Segments segments(count);
  for (auto& segment : segments) {
    ASSIGN_OR_RETURN(segment, Segment::Create(bytes));
  }
  return segments;
}

// Adds each row of a matrix of tiles' sums, in double and in the tiles' order.
std::vector<double> AddTiles(const at::Tensor& sums) {
  std::vector<double> totals;
  const int64_t tiles = sums.size(1);
  for (int64_t row = 0; row < sums.size(0); ++row) {
    const float* start = sums.const_data_ptr<float>() + (row * tiles);
    totals.push_back(std::accumulate(start, start + tiles, 0.0));
  }
  return totals;
}

}  // namespace

struct ParameterServer::Impl {
  explicit Impl(std::shared_ptr<const Package> model) : package(std::move(model)), layout(*package) {}

  // The caller takes the first shard itself. What a shard throws is thrown here, once all have ended.
  template <class Work>
  void OnEachShard(Work work) {
    std::vector<std::packaged_task<void()>> tasks;
    tasks.reserve(shards.size());
    for (size_t i = 0; i < shards.size(); ++i) tasks.emplace_back([&, i] { work(shards[i], ranges[i]); });
    for (size_t i = 1; i < tasks.size(); ++i) threads->run([&task = tasks[i]] { task(); });
    tasks[0]();
    threads->waitWorkComplete();
    for (auto& task : tasks) task.get_future().get();
  }

  void FoldBuffers(const Segment& output) const {
    for (const Layout::Entry& entry : layout.buffers) {
      const v1::ModelTensor& buffer = package->manifest().tensors(entry.tensor);
      const at::Tensor committed = TensorAt(guesses[0]->data() + entry.offset, package->tensor(entry.tensor));
      const at::Tensor left = TensorAt(output.data() + entry.offset, package->tensor(entry.tensor));
      if (buffer.role() == v1::ROLE_REPLACED) {
        committed.copy_(left);
      } else {
        (buffer.decay() == 1 ? committed : committed.mul_(buffer.decay())).add_(left);
      }
    }
  }

  // Every guess reads the buffers as they are committed.
  void SpreadBuffers() const {
    for (size_t i = 1; i < guesses.size(); ++i) {
      std::memcpy(guesses[i]->data() + layout.flat_bytes(), guesses[0]->data() + layout.flat_bytes(),
                  layout.snapshot_bytes - layout.flat_bytes());
    }
  }

  std::shared_ptr<const Package> package;
  Layout layout;
  Segments guesses;
  std::vector<std::string> state_names;
  Segments state;
  std::vector<Range> ranges;
  std::vector<Shard> shards;
  std::unique_ptr<c10::ThreadPool> threads;
};

ParameterServer::ParameterServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
ParameterServer::ParameterServer(ParameterServer&&) noexcept = default;
ParameterServer::~ParameterServer() = default;

absl::StatusOr<ParameterServer> ParameterServer::Create(std::shared_ptr<const Package> package,
                                                        const v1::OptimizerSpec& optimizer, int window, int shards) {
  auto impl = std::make_unique<Impl>(std::move(package));
  const Layout& layout = impl->layout;
  impl->state_names = OptimizerStateNames(optimizer);
  ASSIGN_OR_RETURN(impl->state, CreateSegments(impl->state_names.size(), layout.flat_bytes()));
  ASSIGN_OR_RETURN(impl->guesses, CreateSegments(window == 1 ? 1 : window + 1, layout.snapshot_bytes));
  for (const auto& guess : impl->guesses) {
    for (const auto* entries : {&layout.trained, &layout.buffers}) {
      for (const Layout::Entry& entry : *entries) {
        std::ranges::copy(impl->package->tensor(entry.tensor).bytes, guess->data() + entry.offset);
      }
    }
  }
  const int64_t count = std::min<int64_t>(shards, layout.tiles);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = i * layout.tiles / count;
    const Range range{.first = first, .tiles = ((i + 1) * layout.tiles / count) - first};
    impl->ranges.push_back(range);
    impl->shards.emplace_back(optimizer, range.Of(impl->guesses), range.Of(impl->state));
  }
  impl->threads = std::make_unique<c10::ThreadPool>(static_cast<int>(count - 1));
  return ParameterServer(std::move(impl));
}

const std::shared_ptr<Segment>& ParameterServer::guess(int index) const { return impl_->guesses[index]; }

std::vector<double> ParameterServer::Reduce(std::span<const StepOutputs> steps) {
  const at::Tensor norms = at::empty({std::ssize(steps), impl_->layout.tiles});
  impl_->OnEachShard([&](Shard& shard, const Range& range) {
    for (int64_t i = 0; i < std::ssize(steps); ++i) {
      shard.Reduce(range.Of(steps[i]), norms[i].narrow(0, range.first, range.tiles));
    }
  });
  return AddTiles(norms);
}

std::vector<double> ParameterServer::RollOut(std::span<const StepOutputs> steps, std::span<const Update> updates) {
  const at::Tensor distances = at::empty({std::ssize(updates), impl_->layout.tiles});
  impl_->OnEachShard([&](Shard& shard, const Range& range) {
    shard.RollOut(range.OfSums(steps), updates, distances.narrow(1, range.first, range.tiles));
  });
  return AddTiles(distances);
}

void ParameterServer::Commit(std::span<const StepOutputs> steps, std::span<const Update> updates) {
  impl_->OnEachShard([&](Shard& shard, const Range& range) { shard.Commit(range.OfSums(steps), updates); });
  for (const StepOutputs& outputs : steps) impl_->FoldBuffers(*outputs[0]);
  impl_->SpreadBuffers();
}

void ParameterServer::ShiftGuesses(int accepted, int rolled_out) {
  impl_->OnEachShard([&](Shard& shard, const Range&) { shard.ShiftGuesses(accepted, rolled_out); });
}

std::vector<TensorView> ParameterServer::State() const {
  std::vector<TensorView> views;
  const auto add = [&](std::string_view section, const Segment& segment, const std::vector<Layout::Entry>& entries) {
    for (const Layout::Entry& entry : entries) {
      TensorView& view = views.emplace_back(impl_->package->tensor(entry.tensor));
      view.name = CheckpointName(section, view.name);
      view.bytes = segment.bytes().substr(entry.offset, view.bytes.size());
    }
  };
  const Layout& layout = impl_->layout;
  add(kModelSection, *impl_->guesses[0], layout.trained);
  add(kModelSection, *impl_->guesses[0], layout.buffers);
  for (size_t i = 0; i < impl_->state.size(); ++i) add(impl_->state_names[i], *impl_->state[i], layout.trained);
  for (size_t i = 1; i < impl_->guesses.size(); ++i) add(GuessSection(i), *impl_->guesses[i], layout.trained);
  return views;
}

absl::Status ParameterServer::Restore(const SafetensorsFile& checkpoint) {
  for (const TensorView& view : State()) {
    ASSIGN_OR_RETURN(const TensorView saved, checkpoint.Find(view.name));
    if (saved.dtype != view.dtype || saved.shape != view.shape) {
      return absl::InvalidArgumentError(absl::StrCat("'", view.name, "' has another shape in the checkpoint"));
    }
    std::ranges::copy(saved.bytes, const_cast<char*>(view.bytes.data()));
  }
  impl_->SpreadBuffers();
  return absl::OkStatus();
}

void LeaveThreadsToShards() { at::set_num_threads(1); }

}  // namespace mlctl
