// A job whose model is one number, for the simulation.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "absl/log/check.h"
#include "coordinator/planning/dispatcher.h"
#include "core/training/round_engine.h"
#include "core/training/seeds.h"
#include "core/training/tree.h"

namespace mlctl {

// It runs on the real round engine. Its addition is far from associative, so a sum in another order, or
// with a micro-batch missing, doubled or taken at the wrong guess, gives another result.
class SimulatedJob {
 public:
  SimulatedJob(int steps, int window, int micro_batches)
      : window_(window), micro_batches_(micro_batches), guesses_(window + 1, 1) {
    spec_.set_steps(steps);
    spec_.mutable_optimizer()->set_lr(0.1);
  }

  bool done() const { return progress_.step() == spec_.steps(); }
  double weight() const { return guesses_[0]; }
  int64_t rounds() const { return progress_.rounds(); }
  int64_t tasks() const { return int64_t{window_} * micro_batches_; }

  // The micro-batches of each step of the next round.
  std::vector<int> Plan() { return std::vector<int>(Engine().StepsToPlan(), micro_batches_); }

  double Evaluate(const Dispatcher::Task& task) const {
    std::vector<double> leaves;
    for (int i = task.first; i < task.first + task.micro_batches; ++i) {
      const uint64_t seed = DeriveSeed(0, Purpose::kTraining, progress_.step() + task.step, i);
      leaves.push_back(std::sin(guesses_[task.step] + static_cast<double>(seed % 1000)));
    }
    return AddUp(std::move(leaves));
  }

  void Commit(std::span<const Dispatcher::Task> tasks, std::span<const double> answers) {
    std::vector<std::vector<double>> parts(Plan().size());
    for (size_t i = 0; i < tasks.size(); ++i) parts[tasks[i].step].push_back(answers[i]);
    RoundEngine engine = Engine();
    const auto updates = engine.Updates(std::vector(parts.size(), StepResult{.count = 1}));
    CHECK_OK(updates.status());
    std::vector<double> rolled_out = {guesses_[0]};
    std::vector<double> distances;
    for (size_t i = 0; i < parts.size(); ++i) {
      rolled_out.push_back(rolled_out.back() - ((*updates)[i].lr * AddUp(parts[i])));
      if (engine.needs_rollout()) distances.push_back(std::pow(rolled_out.back() - guesses_[i + 1], 2));
    }
    const size_t accepted = engine.Decide(distances);
    for (size_t i = 0; i < guesses_.size(); ++i) guesses_[i] = rolled_out[std::min(accepted + i, parts.size())];
    progress_.set_step(progress_.step() + static_cast<int64_t>(accepted));
  }

  // To the end, on one executor that never fails.
  void RunUndisturbed() {
    while (!done()) {
      std::vector<Dispatcher::Task> tasks;
      std::vector<double> answers;
      for (int step = 0; step < std::ssize(Plan()); ++step) {
        answers.push_back(Evaluate(tasks.emplace_back(step, 0, micro_batches_)));
      }
      Commit(tasks, answers);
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
  std::vector<double> guesses_;
};

}  // namespace mlctl
