// A job whose model is one number, for the simulation.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "absl/log/check.h"
#include "core/training/round_engine.h"
#include "core/training/seeds.h"
#include "core/training/tree.h"

namespace mlctl {

// It runs on the real round engine, which it makes anew for each call, as a resume would. Its addition is far
// from associative, so a sum in another order, or with a micro-batch missing, doubled or taken at the wrong
// guess, gives another result.
class SimulatedJob {
 public:
  SimulatedJob(int steps, int window, int micro_batches)
      : window_(window), micro_batches_(micro_batches), places_(window + 1, 1) {
    spec_.set_steps(steps);
    spec_.mutable_optimizer()->set_lr(0.1);
    spec_.mutable_strategy()->set_rule(v1::RULE_ADAPTIVE_THRESHOLD);
    spec_.mutable_strategy()->set_window(window);
  }

  bool done() const { return progress_.step() == spec_.steps(); }
  double weight() const { return places_[0]; }
  int64_t step() const { return progress_.step(); }
  int64_t rounds() const { return progress_.rounds(); }
  int micro_batches() const { return micro_batches_; }
  int64_t tasks() const { return int64_t{window_} * micro_batches_; }

  std::vector<Evaluation> Evaluations() { return Engine().Evaluations(); }
  double Snapshot(const Evaluation& evaluation) const { return places_[evaluation.place]; }

  static double Evaluate(int64_t step, double snapshot, int first, int micro_batches) {
    std::vector<double> leaves;
    for (int i = first; i < first + micro_batches; ++i) {
      leaves.push_back(std::sin(snapshot + static_cast<double>(DeriveSeed(0, Purpose::kTraining, step, i) % 1000)));
    }
    return AddUp(std::move(leaves));
  }

  // Takes the answers to the first evaluation's tasks. A guess's gradient is now and then not finite.
  void Take(std::vector<double> answers) {
    RoundEngine engine = Engine();
    const double gradient = AddUp(std::move(answers));
    const bool flawed = engine.Evaluations()[0].place > 0 && std::fmod(std::abs(gradient), 0.1) < 0.01;
    const auto planned = engine.Plan({.loss = flawed ? NAN : 0, .count = 1});
    CHECK_OK(planned.status());
    if (const std::optional<Move>& move = *planned) {
      places_[move->to] = places_[move->from] - (move->update.lr * gradient);
      const double distance = move->measure ? places_[move->to] - places_[move->to + 1] : 0;
      if (move->commit) std::ranges::rotate(places_, places_.begin() + move->to);
      engine.Observe(*move, {.squared_distance = distance * distance});
    }
    while (const std::optional<Coast> coast = engine.NextCoast()) places_[coast->to] = places_[coast->from];
  }

  // To the end, on one executor that never fails.
  void RunUndisturbed() {
    while (!done()) {
      const Evaluation next = Evaluations()[0];
      Take({Evaluate(next.step, Snapshot(next), 0, micro_batches_)});
    }
  }

 private:
  RoundEngine Engine() { return {spec_, window_, /*trained_elements=*/10'000, progress_}; }

  static double AddUp(std::vector<double> sums) {
    const int leaves = static_cast<int>(sums.size());
    for (int leaf = 0; leaf < leaves; ++leaf) {
      AddCompletedSums(leaf, leaves, [&](int into, int from) { sums[into] = (0.9 * sums[into]) + (0.7 * sums[from]); });
    }
    return sums[0];
  }

  v1::JobSpec spec_;
  v1::Progress progress_;
  int window_;
  int micro_batches_;
  std::vector<double> places_;
};

}  // namespace mlctl
