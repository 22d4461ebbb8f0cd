#pragma once

#include <cmath>

namespace mlctl {

// A moving average over about five lessons.
inline double Smooth(double average, double sample) { return std::lerp(average, sample, 0.2); }

}  // namespace mlctl
