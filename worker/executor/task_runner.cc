#include "worker/executor/task_runner.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include <bit>
#include <map>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/os/machine.h"
#include "core/spec/resolve.h"
#include "core/training/aten.h"
#include "core/training/batches.h"
#include "core/training/layout.h"
#include "core/training/seeds.h"
#include "core/training/tree.h"
#include "worker/executor/dataset.h"
#include "worker/graph/interpreter.h"

namespace mlctl {
namespace {

// LibTorch's CPU allocator throws a plain error.
bool IsOutOfMemory(const std::exception& error) {
  return absl::StrContains(error.what(), "DefaultCPUAllocator") || absl::StrContains(error.what(), "bad_alloc");
}

// A graph with the rows that it runs on.
struct Pass {
  Interpreter interpreter;
  Dataset data;
  Batches batches;
  Purpose purpose;
};

// Where one sum of gradients is kept.
struct Sum {
  at::Tensor flat;
  // A view for each trained tensor.
  std::vector<at::Tensor> parts;
};

}  // namespace

class TaskRunner::Impl {
 public:
  Impl(v1::JobSpec spec, std::shared_ptr<const Package> package)
      : spec_(std::move(spec)), package_(std::move(package)), layout_(*package_) {
    for (int i = 0; i < package_->manifest().tensors_size(); ++i) {
      const TensorView& view = package_->tensor(i);
      fixed_.push_back(RoleOf(i) == v1::ROLE_FIXED ? TensorAt(view.bytes.data(), view) : at::Tensor());
    }
  }

  absl::Status AddPass(const v1::Graph& graph, const v1::Dataset& rows, const Batches& batches, Purpose purpose,
                       const BlobFinder& find) {
    ASSIGN_OR_RETURN(Dataset data, Dataset::Open(rows, find));
    passes_.push_back(
        {.interpreter = Interpreter(graph), .data = std::move(data), .batches = batches, .purpose = purpose});
    return absl::OkStatus();
  }

  absl::Status Check(const v1::Task& task, const Segment& snapshot, const Segment* output) const {
    const size_t pass = task.validation() ? 1 : 0;
    const bool fits =
        pass < passes_.size() && task.step() >= 0 && task.first_micro_batch() >= 0 &&
        task.micro_batches() <= passes_[pass].batches.MicroBatches(task.step()) - task.first_micro_batch() &&
        snapshot.size() == layout_.snapshot_bytes &&
        (task.validation() || (output != nullptr && output->size() == layout_.snapshot_bytes));
    return fits ? absl::OkStatus() : absl::InvalidArgumentError("a task does not fit its job");
  }

  void Validate(const v1::Task& task, const Segment& snapshot, v1::TaskResult& result) {
    const c10::AutoGradMode no_grad(false);
    for (int i = 0; i < task.micro_batches(); ++i) {
      Forward(passes_[1], task, task.first_micro_batch() + i, TensorsOf(snapshot), *result.add_micro_batches());
    }
  }

  void Train(const v1::Task& task, const Segment& snapshot, const Segment& output, v1::TaskResult& result) {
    std::vector<at::Tensor> tensors = TensorsOf(snapshot);
    std::vector<at::Tensor> trained;
    trained.reserve(layout_.trained.size());
    for (const Layout::Entry& entry : layout_.trained) trained.push_back(tensors[entry.tensor]);

    for (int leaf = 0; leaf < task.micro_batches(); ++leaf) {
      const int micro_batch = task.first_micro_batch() + leaf;
      for (const Layout::Entry& entry : layout_.buffers) {
        const at::Tensor& committed = TensorsOf(snapshot)[entry.tensor];
        tensors[entry.tensor] =
            RoleOf(entry.tensor) == v1::ROLE_ACCUMULATED ? at::zeros_like(committed) : committed.clone();
      }
      v1::TaskResult::MicroBatch& scalars = *result.add_micro_batches();
      const at::Tensor loss = Forward(passes_[0], task, micro_batch, tensors, scalars);
      Backward(loss, scalars.count(), trained, SumAt(leaf, output));

      const c10::AutoGradMode no_grad(false);
      AddCompletedSums(leaf, task.micro_batches(),
                       [&](int into, int from) { SumAt(into, output).flat.add_(SumAt(from, output).flat); });
      if (micro_batch != 0) continue;
      for (const Layout::Entry& entry : layout_.buffers) ViewOf(output.data(), entry).copy_(tensors[entry.tensor]);
    }
  }

 private:
  v1::Role RoleOf(int tensor) const { return package_->manifest().tensors(tensor).role(); }

  at::Tensor ViewOf(const void* snapshot, const Layout::Entry& entry) const {
    return TensorAt(static_cast<const char*>(snapshot) + entry.offset, package_->tensor(entry.tensor));
  }

  // All the package's tensors, with those that change read from this snapshot.
  const std::vector<at::Tensor>& TensorsOf(const Segment& snapshot) {
    const auto [found, added] = snapshots_.try_emplace(snapshot.id(), fixed_);
    if (added) {
      for (const Layout::Entry& entry : layout_.trained) {
        found->second[entry.tensor] = ViewOf(snapshot.data(), entry).requires_grad_();
      }
      for (const Layout::Entry& entry : layout_.buffers) found->second[entry.tensor] = ViewOf(snapshot.data(), entry);
    }
    return found->second;
  }

  // Where the sum that starts at this leaf is kept. The sums that wait for a partner are as many as the
  // leaf has bits set, and the first of them is the output itself.
  const Sum& SumAt(int leaf, const Segment& output) {
    const int depth = std::popcount(static_cast<unsigned>(leaf));
    Sum& sum = depth == 0 ? outputs_[output.id()] : scratch_[depth];
    if (!sum.flat.defined()) {
      const int64_t elements = layout_.tiles * kTileElements;
      sum.flat = depth == 0 ? VectorAt(output.data(), elements) : at::zeros({elements});
      for (const Layout::Entry& entry : layout_.trained) sum.parts.push_back(ViewOf(sum.flat.data_ptr(), entry));
    }
    return sum;
  }

  at::Tensor Forward(Pass& pass, const v1::Task& task, int micro_batch, std::span<const at::Tensor> tensors,
                     v1::TaskResult::MicroBatch& scalars) const {
    // Every validation draws the same numbers, so that two of them differ by their weights alone.
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    generator.set_current_seed(
        DeriveSeed(spec_.seed(), pass.purpose, task.validation() ? 0 : task.step(), micro_batch));
    const std::vector<int64_t> rows = pass.batches.Rows(task.step(), micro_batch);
    const Interpreter::Outputs outputs = pass.interpreter.Run(
        {.tensors = tensors, .columns = pass.data.Gather(rows), .step = task.step(), .total_steps = spec_.steps()});
    scalars.set_loss(outputs.loss.item<double>());
    scalars.set_count(outputs.count.value_or(static_cast<double>(rows.size())));
    scalars.mutable_metrics()->Assign(outputs.metrics.begin(), outputs.metrics.end());
    return outputs.loss;
  }

  // Writes count × gradient. With a count of zero the loss is NaN, and this is exactly zero.
  static void Backward(const at::Tensor& loss, double count, const std::vector<at::Tensor>& trained, const Sum& sum) {
    std::vector<at::Tensor> gradients(trained.size());
    if (count != 0) {
      gradients = torch::autograd::grad({loss}, trained, {at::full_like(loss, count)}, /*retain_graph=*/false,
                                        /*create_graph=*/false, /*allow_unused=*/true);
    }
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) {
        sum.parts[i].zero_();
      } else {
        sum.parts[i].copy_(gradients[i].is_sparse() ? gradients[i].to_dense() : gradients[i]);
      }
    }
  }

  const v1::JobSpec spec_;
  const std::shared_ptr<const Package> package_;
  const Layout layout_;
  // By the package's index. Undefined for those that a snapshot holds.
  std::vector<at::Tensor> fixed_;
  // Training and, if the job has it, validation.
  std::vector<Pass> passes_;
  // By segment, and by depth.
  std::map<int64_t, std::vector<at::Tensor>> snapshots_;
  std::map<int64_t, Sum> outputs_;
  std::map<int, Sum> scratch_;
};

TaskRunner::TaskRunner(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
TaskRunner::TaskRunner(TaskRunner&&) noexcept = default;
TaskRunner::~TaskRunner() = default;

absl::StatusOr<TaskRunner> TaskRunner::Load(const v1::JobDefinition& job, const BlobFinder& find) try {
  const v1::JobSpec& spec = job.spec();
  ASSIGN_OR_RETURN(const Path path, find(job.package()));
  ASSIGN_OR_RETURN(const auto package, Package::Open(path));
  if (const auto fault = CheckDefinition(job, package->manifest())) return fault->ToStatus();
  at::set_num_threads(std::max(1, spec.threads()));
  auto impl = std::make_unique<Impl>(spec, package);
  RETURN_IF_ERROR(impl->AddPass(package->manifest().train(), job.train(), Batches::Training(spec, RowsOf(job.train())),
                                Purpose::kTraining, find));
  if (job.has_val()) {
    RETURN_IF_ERROR(impl->AddPass(package->manifest().eval(), job.val(), Batches::Validation(spec, RowsOf(job.val())),
                                  Purpose::kValidation, find));
  }
  return TaskRunner(std::move(impl));
} catch (const std::exception& error) {
  return absl::InvalidArgumentError("cannot load the model: " + MessageOf(error));
}

absl::StatusOr<v1::TaskResult> TaskRunner::Run(const v1::Task& task, const Segment& snapshot, const Segment* output) {
  RETURN_IF_ERROR(impl_->Check(task, snapshot, output));
  v1::TaskResult result;
  const absl::Duration start = Uptime();
  try {
    if (task.validation()) {
      impl_->Validate(task, snapshot, result);
    } else {
      impl_->Train(task, snapshot, *output, result);
    }
  } catch (const std::exception& error) {
    if (IsOutOfMemory(error)) {
      return absl::ResourceExhaustedError(
          absl::StrCat("it ran out of memory; try a smaller micro_batch_size (", MessageOf(error), ")"));
    }
    result.set_error(MessageOf(error));
  }
  result.set_seconds(absl::ToDoubleSeconds(Uptime() - start));
  return result;
}

}  // namespace mlctl
