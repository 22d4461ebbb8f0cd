#include "core/training/shard.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/sum.h>

#include "core/training/layout.h"
#include "core/training/tree.h"

namespace mlctl {
namespace {

constexpr int64_t kBlockTiles = 16;

}  // namespace

// Consecutive tiles of the shard.
struct Shard::Block {
  at::Tensor Of(const at::Tensor& whole) const { return whole.narrow(0, first * kTileElements, tiles * kTileElements); }
  at::Tensor Fit(const at::Tensor& scratch) const { return scratch.narrow(0, 0, tiles * kTileElements); }

  // Writes this block's elements of `sums`, one for each tile. `scratch` may be `values`.
  void SumSquares(const at::Tensor& values, at::Tensor scratch, const at::Tensor& sums) const {
    at::mul_out(scratch, values, values);
    at::Tensor own = sums.narrow(0, first, tiles);
    at::sum_out(own, scratch.view({tiles, kTileElements}), 1);
  }

  int64_t first;
  int64_t tiles;
};

Shard::Shard(v1::OptimizerSpec optimizer, std::vector<at::Tensor> guesses, std::vector<at::Tensor> state)
    : optimizer_(std::move(optimizer)), guesses_(std::move(guesses)), state_(std::move(state)) {
  const auto block = [&] { return at::empty({kBlockTiles * kTileElements}, guesses_[0].options()); };
  scratch_ = block();
  scratch_weights_ = block();
  for (size_t i = 0; i < state_.size(); ++i) scratch_state_.push_back(block());
  step_count_ = at::empty({}, guesses_[0].options());
}

template <class Work>
void Shard::ForEachBlock(Work work) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const int64_t tiles = guesses_[0].numel() / kTileElements;
  for (int64_t first = 0; first < tiles; first += kBlockTiles) {
    work(Block{.first = first, .tiles = std::min(kBlockTiles, tiles - first)});
  }
}

void Shard::Step(const at::Tensor& weights, at::TensorList state, const at::Tensor& gradient, const Update& update) {
  at::Tensor scaled = scratch_.narrow(0, 0, gradient.numel());
  at::mul_out(scaled, gradient, update.scale);
  const v1::OptimizerSpec& spec = optimizer_;
  if (spec.type() == v1::OPTIMIZER_TYPE_SGD) {
    at::_fused_sgd_(weights, scaled, state, spec.weight_decay(), spec.momentum(), update.lr, spec.dampening(),
                    spec.nesterov(), /*maximize=*/false, /*is_first_step=*/update.step == 0);
    return;
  }
  step_count_.fill_(update.step + 1);
  const auto adam =
      spec.type() == v1::OPTIMIZER_TYPE_ADAM ? at::_ops::_fused_adam_::call : at::_ops::_fused_adamw_::call;
  adam(weights, scaled, state[0], state[1], state.slice(2), step_count_, update.lr, spec.betas(0), spec.betas(1),
       spec.weight_decay(), spec.eps(), spec.amsgrad(), /*maximize=*/false, std::nullopt, std::nullopt);
}

void Shard::Reduce(std::span<const at::Tensor> parts, const at::Tensor& squared_norms) {
  const int leaves = static_cast<int>(parts.size());
  ForEachBlock([&](const Block& block) {
    for (int leaf = 0; leaf < leaves; ++leaf) {
      AddCompletedSums(leaf, leaves, [&](int into, int from) { block.Of(parts[into]).add_(block.Of(parts[from])); });
    }
    block.SumSquares(block.Of(parts[0]), block.Fit(scratch_), squared_norms);
  });
}

void Shard::RollOut(std::span<const at::Tensor> gradients, std::span<const Update> updates,
                    const at::Tensor& squared_distances) {
  ForEachBlock([&](const Block& block) {
    const at::Tensor weights = block.Fit(scratch_weights_).copy_(block.Of(guesses_[0]));
    std::vector<at::Tensor> state;
    state.reserve(state_.size());
    for (size_t i = 0; i < state_.size(); ++i) state.push_back(block.Fit(scratch_state_[i]).copy_(block.Of(state_[i])));
    for (int64_t i = 0; i < std::ssize(updates); ++i) {
      Step(weights, state, block.Of(gradients[i]), updates[i]);
      const at::Tensor guess = block.Of(guesses_[i + 1]);
      at::Tensor difference = block.Fit(scratch_);
      at::sub_out(difference, weights, guess);
      block.SumSquares(difference, difference, squared_distances[i]);
      guess.copy_(weights);
    }
  });
}

void Shard::Commit(std::span<const at::Tensor> gradients, std::span<const Update> updates) {
  ForEachBlock([&](const Block& block) {
    const at::Tensor weights = block.Of(guesses_[0]);
    std::vector<at::Tensor> state;
    state.reserve(state_.size());
    for (const at::Tensor& whole : state_) state.push_back(block.Of(whole));
    for (size_t i = 0; i < updates.size(); ++i) Step(weights, state, block.Of(gradients[i]), updates[i]);
  });
}

void Shard::ShiftGuesses(int accepted, int rolled_out) {
  ForEachBlock([&](const Block& block) {
    for (int i = 1; i < std::ssize(guesses_); ++i) {
      if (i != rolled_out) block.Of(guesses_[i]).copy_(block.Of(guesses_[std::min(accepted + i, rolled_out)]));
    }
  });
}

}  // namespace mlctl
