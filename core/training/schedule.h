#pragma once

#include <cstdint>

#include "mlctl/v1/spec.pb.h"

namespace mlctl {

// The learning rate of a step of a resolved job. Steps count from zero.
double LearningRate(const v1::JobSpec& spec, int64_t step);

}  // namespace mlctl
