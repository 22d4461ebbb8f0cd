// The scalars of one step.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace mlctl {

// What a step's tasks returned, but for the tensors.
struct StepResult {
  // Means over the whole batch.
  double loss = 0;
  std::vector<double> metrics = {};
  double count = 0;
  // Of Σ count × gradient.
  double squared_norm = 0;
  // What the model raised, if it did.
  std::string error = {};
};

// What the optimizer needs to take the step.
struct Update {
  int64_t step;
  double lr;
  // Turns Σ count × gradient into the mean gradient, clipped.
  double scale;
  // Before clipping.
  double gradient_norm;
};

}  // namespace mlctl
