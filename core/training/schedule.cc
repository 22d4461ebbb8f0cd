#include "core/training/schedule.h"

#include <cmath>
#include <numbers>

namespace mlctl {

double LearningRate(const v1::JobSpec& spec, int64_t step) {
  const v1::ScheduleSpec& schedule = spec.schedule();
  const double peak = spec.optimizer().lr();
  const int64_t warmup = schedule.warmup_steps();
  if (step < warmup) return peak * static_cast<double>(step + 1) / static_cast<double>(warmup);
  if (schedule.type() == v1::SCHEDULE_TYPE_CONSTANT) return peak;
  const double last = schedule.has_final_lr() ? schedule.final_lr() : peak * schedule.final_lr_ratio();
  if (step >= schedule.steps()) return last;
  const double progress = static_cast<double>(step - warmup) / static_cast<double>(schedule.steps() - warmup);
  return last + ((peak - last) * (1 + std::cos(std::numbers::pi * progress)) / 2);
}

}  // namespace mlctl
