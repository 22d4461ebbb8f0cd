#include "core/training/round_engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "core/training/schedule.h"

namespace mlctl {
namespace {

// As in torch.nn.utils.clip_grad_norm_.
constexpr double kClipEpsilon = 1e-6;
// The published rule's errors are mean squares in units of 1e-6.
constexpr double kErrorScale = 1e6;

// Why a step's result cannot be used. Empty where it can.
std::string Flaw(const StepResult& result) {
  constexpr std::string_view kAdvice = "; check the data, lower optimizer.lr or set optimizer.clip_norm";
  if (!result.error.empty()) return result.error;
  if (result.count == 0) return "the loss is NaN, since its count is zero: is the whole batch padding?";
  if (!std::isfinite(result.loss)) {
    return absl::StrCat("the loss is ", std::isnan(result.loss) ? "NaN" : "infinite", kAdvice);
  }
  if (!std::isfinite(result.squared_norm)) return absl::StrCat("the gradient is NaN or infinite", kAdvice);
  return "";
}

}  // namespace

int WindowOf(const v1::JobSpec& spec, const v1::Package& package) {
  const v1::StrategySpec& strategy = spec.strategy();
  if (strategy.type() != v1::STRATEGY_TYPE_SPECULATIVE) return 1;
  // A guess reads such a buffer as it was at the round's start, which is not exact.
  const bool exact = strategy.threshold() == 0 && strategy.ema_decay() == 1;
  const bool rewrites =
      std::ranges::any_of(package.tensors(), [](const v1::ModelTensor& t) { return t.role() == v1::ROLE_REPLACED; });
  return exact && rewrites ? 1 : strategy.window();
}

RoundEngine::RoundEngine(const v1::JobSpec& spec, int window, int64_t trained_elements, v1::Progress& progress)
    : spec_(spec), window_(window), trained_elements_(trained_elements), progress_(progress) {
  if (progress.rounds() == 0) progress.set_threshold(spec.strategy().threshold());
}

int RoundEngine::StepsToPlan() const {
  return static_cast<int>(std::clamp<int64_t>(spec_.steps() - progress_.step(), 0, window_));
}

absl::StatusOr<std::vector<Update>> RoundEngine::Updates(std::span<const StepResult> results) const {
  std::vector<Update> updates;
  for (const StepResult& result : results) {
    const int64_t step = progress_.step() + std::ssize(updates);
    if (const std::string flaw = Flaw(result); !flaw.empty()) {
      if (updates.empty()) return absl::InvalidArgumentError(absl::StrCat("step ", step, ": ", flaw));
      break;
    }
    const double norm = std::sqrt(result.squared_norm) / result.count;
    const v1::OptimizerSpec& optimizer = spec_.optimizer();
    const double clip = optimizer.has_clip_norm() ? std::min(1.0, optimizer.clip_norm() / (norm + kClipEpsilon)) : 1;
    updates.push_back(
        {.step = step, .lr = LearningRate(spec_, step), .scale = clip / result.count, .gradient_norm = norm});
  }
  return updates;
}

int RoundEngine::Decide(std::span<const double> squared_distances) {
  progress_.set_rounds(progress_.rounds() + 1);
  progress_.set_gradient_evaluations(progress_.gradient_evaluations() + StepsToPlan());
  if (squared_distances.empty()) return 1;

  std::vector<double> errors;
  errors.reserve(squared_distances.size());
  for (const double distance : squared_distances) {
    errors.push_back(kErrorScale * distance / static_cast<double>(trained_elements_));
  }
  const double threshold = progress_.threshold();
  // Written so that a NaN is too far.
  const auto too_far = std::ranges::find_if(errors, [&](double error) { return !(error <= threshold); });

  // The published "median" is the error at the middle position, not the middle value.
  const double typical = spec_.strategy().aggregate() == v1::AGGREGATE_MEAN
                             ? std::accumulate(errors.begin(), errors.end(), 0.0) / static_cast<double>(errors.size())
                             : errors[errors.size() / 2];
  const double decay = spec_.strategy().ema_decay();
  if (std::isfinite(typical)) progress_.set_threshold((decay * threshold) + ((1 - decay) * typical));
  return static_cast<int>(std::min(too_far - errors.begin() + 1, std::ssize(errors)));
}

}  // namespace mlctl
