#include "core/training/round_engine.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/training/guarded_rule.h"
#include "core/training/schedule.h"
#include "core/training/threshold_rule.h"

namespace mlctl {
namespace {

// As in torch.nn.utils.clip_grad_norm_.
constexpr double kClipEpsilon = 1e-6;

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

Update UpdateOf(const v1::JobSpec& spec, int64_t step, const StepResult& result) {
  const double norm = std::sqrt(result.squared_norm) / result.count;
  const v1::OptimizerSpec& optimizer = spec.optimizer();
  const double clip = optimizer.has_clip_norm() ? std::min(1.0, optimizer.clip_norm() / (norm + kClipEpsilon)) : 1;
  return {.step = step, .lr = LearningRate(spec, step), .scale = clip / result.count, .gradient_norm = norm};
}

}  // namespace

RoundEngine::RoundEngine(const v1::JobSpec& spec, int window, int64_t trained_elements, v1::Progress& progress)
    : spec_(spec), progress_(progress), round_(*progress.mutable_speculation()->mutable_round()) {
  if (window > 1 && spec.strategy().rule() == v1::RULE_GUARDED) {
    rule_ = std::make_unique<GuardedRule>(spec, window, progress);
  } else if (window > 1) {
    rule_ = std::make_unique<ThresholdRule>(spec.strategy(), trained_elements, progress);
  }
  if (round_.window() == 0) round_.set_window(rule_ ? rule_->FirstWindow() : 1);
  // The job was resumed with fewer steps.
  if (round_.taken() > 0 && Left() == 0) EndRound(std::nullopt);
}

int RoundEngine::UpToTheEnd(int steps, int64_t first) const {
  return static_cast<int>(std::clamp<int64_t>(spec_.steps() - first, 0, steps));
}

int RoundEngine::Left() const {
  return UpToTheEnd(round_.window() - round_.taken(), progress_.step() + round_.rolled_out());
}

int RoundEngine::places() const {
  const int guesses = round_.window() - round_.taken() + (rule_ ? rule_->ExtraGuesses() : 0);
  return round_.taken() == 0 ? guesses : 1 + round_.rolled_out() + guesses;
}

std::vector<Evaluation> RoundEngine::Evaluations() const {
  std::vector<Evaluation> evaluations;
  const auto add = [&](const Evaluation& first, int count) {
    for (int i = 0; i < count; ++i) {
      evaluations.push_back(
          {.round = first.round, .step = first.step + i, .place = first.place + i, .window = first.window});
    }
  };
  const int64_t step = progress_.step();
  const int rolled_out = round_.rolled_out();
  if (round_.taken() == 0) {
    add({.round = progress_.rounds(), .step = step, .place = 0, .window = round_.window()},
        coasts_.empty() ? Left() : std::min(Left(), coasts_.front().to));
    return evaluations;
  }
  add({.round = progress_.rounds() - 1, .step = step + rolled_out, .place = 1 + rolled_out, .window = round_.window()},
      Left());
  add({.round = progress_.rounds(), .step = step, .place = 0, .window = round_.next_window()},
      UpToTheEnd(std::min(1 + rolled_out, round_.next_window()), step));
  return evaluations;
}

absl::StatusOr<std::optional<Move>> RoundEngine::Plan(const StepResult& result) {
  const int64_t step = progress_.step() + round_.rolled_out();
  const bool first = round_.taken() == 0;
  if (const std::string flaw = Flaw(result); !flaw.empty()) {
    if (first) return absl::InvalidArgumentError(absl::StrCat("step ", step, ": ", flaw));
    EndRound(std::nullopt);
    return std::nullopt;
  }
  Move move{.update = UpdateOf(spec_, step, result),
            .from = round_.rolled_out(),
            .to = first ? 0 : 1 + round_.rolled_out(),
            .commit = round_.next_window() == 0,
            .measure = rule_ && Left() + rule_->ExtraGuesses() > 1};
  if (rule_) rule_->Prepare(move);
  return move;
}

void RoundEngine::Observe(const Move& move, const Measures& measures) {
  if (round_.taken() == 0) progress_.set_rounds(progress_.rounds() + 1);
  progress_.set_gradient_evaluations(progress_.gradient_evaluations() + 1);
  round_.set_taken(round_.taken() + 1);
  if (move.commit) {
    progress_.set_step(progress_.step() + 1);
  } else {
    round_.set_rolled_out(round_.rolled_out() + 1);
  }
  const Rule::Verdict verdict = rule_ ? rule_->Judge(move, measures, Left()) : Rule::Verdict::kAccept;
  // The first gradient that is refused is always taken, since a rule may learn from it.
  if (Left() == 0 || (verdict == Rule::Verdict::kUseless && !move.commit)) {
    EndRound(move.update.step);
  } else if (verdict != Rule::Verdict::kAccept) {
    Close();
  }
}

void RoundEngine::Close() {
  if (round_.next_window() == 0) round_.set_next_window(rule_ ? rule_->Close(round_.taken(), round_.window()) : 1);
}

void RoundEngine::EndRound(std::optional<int64_t> last_step) {
  Close();
  progress_.set_gradient_evaluations(progress_.gradient_evaluations() + Left());
  const int last = round_.rolled_out();
  const int window = round_.next_window();
  round_.Clear();
  round_.set_window(window);
  if (!rule_) return;
  rule_->End();
  for (int to = last + 1; to < places(); ++to) {
    coasts_.push_back({.from = last, .to = to, .strides = last_step ? rule_->Strides(*last_step, to - last) : 0});
  }
}

std::optional<Coast> RoundEngine::NextCoast() {
  if (coasts_.empty()) return std::nullopt;
  const Coast coast = coasts_.front();
  coasts_.pop_front();
  return coast;
}

}  // namespace mlctl
