#include "core/training/window.h"

#include <algorithm>

namespace mlctl {
namespace {

// Of a window that follows acceptance. Each guess costs a copy of the weights, and few jobs accept more.
constexpr int kWidestOwnWindow = 12;
constexpr int kUsualOwnWindow = 4;
// The guarded rule's acceptance levels off about here, however wide the window.
constexpr int kUsualReach = 8;

}  // namespace

int WindowOf(const v1::JobSpec& spec, const v1::Package& package) {
  const v1::StrategySpec& strategy = spec.strategy();
  if (strategy.type() != v1::STRATEGY_TYPE_SPECULATIVE) return 1;
  if (strategy.rule() == v1::RULE_GUARDED) {
    // No guess is exact, so none would be accepted.
    if (strategy.tolerance() == 0) return 1;
    return strategy.has_window() ? strategy.window() : kWidestOwnWindow;
  }
  // A guess reads such a buffer as it was at the round's start, which is not exact.
  const bool exact = strategy.threshold() == 0 && strategy.ema_decay() == 1;
  const bool rewrites =
      std::ranges::any_of(package.tensors(), [](const v1::ModelTensor& t) { return t.role() == v1::ROLE_REPLACED; });
  return exact && rewrites ? 1 : strategy.window();
}

int UsefulWindow(const v1::JobSpec& spec, const v1::Package& package) {
  const int window = WindowOf(spec, package);
  if (spec.strategy().rule() != v1::RULE_GUARDED) return window;
  return std::min(window, spec.strategy().has_window() ? kUsualReach : kUsualOwnWindow);
}

}  // namespace mlctl
