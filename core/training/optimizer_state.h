#pragma once

#include <string>
#include <vector>

#include "mlctl/v1/spec.pb.h"

namespace mlctl {

// What the optimizer keeps for each parameter, by PyTorch's names. Each starts as zeros.
inline std::vector<std::string> OptimizerStateNames(const v1::OptimizerSpec& spec) {
  if (spec.type() == v1::OPTIMIZER_TYPE_SGD) {
    if (spec.momentum() == 0) return {};
    return {"momentum_buffer"};
  }
  if (spec.amsgrad()) return {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  return {"exp_avg", "exp_avg_sq"};
}

}  // namespace mlctl
