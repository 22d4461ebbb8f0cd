// A range of the flat vector, with its optimizer state and its part of the window of guesses.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "core/training/round_engine.h"

namespace mlctl {

// Does a round's tensor work, in the words of round_engine.h, and does not know where it lives. Every
// tensor that it is given covers just its own tiles. It goes through them a block at a time, so that
// all the operations on a block find it in the cache. Not thread-safe; shards are independent.
class Shard {
 public:
  // `guesses[0]` is the committed weights. A window of one has no other; else there are window + 1.
  Shard(v1::OptimizerSpec optimizer, std::vector<at::Tensor> guesses, std::vector<at::Tensor> state);

  // Adds the subtrees of one step into the first, and writes the total's squared norm for each tile.
  void Reduce(std::span<const at::Tensor> parts, const at::Tensor& squared_norms);

  // Steps a scratch copy of the state. Writes ‖y[i+1] − x[i+1]‖² for each tile into row i, and leaves
  // y[i+1] in place of x[i+1].
  void RollOut(std::span<const at::Tensor> gradients, std::span<const Update> updates,
               const at::Tensor& squared_distances);

  // Steps the committed state.
  void Commit(std::span<const at::Tensor> gradients, std::span<const Update> updates);

  // Makes y[accepted] … y[rolled_out] the guesses, and fills the window with copies of the last.
  void ShiftGuesses(int accepted, int rolled_out);

 private:
  struct Block;

  template <class Work>
  void ForEachBlock(Work work);
  void Step(const at::Tensor& weights, at::TensorList state, const at::Tensor& gradient, const Update& update);

  v1::OptimizerSpec optimizer_;
  std::vector<at::Tensor> guesses_;
  std::vector<at::Tensor> state_;

  // A block each.
  at::Tensor scratch_;
  at::Tensor scratch_weights_;
  std::vector<at::Tensor> scratch_state_;
  at::Tensor step_count_;
};

}  // namespace mlctl
