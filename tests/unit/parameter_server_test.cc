#include "core/training/parameter_server.h"

#include <gtest/gtest.h>

#include <random>

#include "core/checkpoint/checkpoint.h"
#include "tests/unit/fixtures.h"

namespace mlctl {
namespace {

// Some 50 tiles, the last of them part full, so that shards and blocks end in different places.
constexpr int64_t kWidth = (50 * kTileElements) + 77;
constexpr int kRounds = 6;

constexpr std::array kOptimizers = {
    "type: OPTIMIZER_TYPE_SGD",
    "type: OPTIMIZER_TYPE_SGD momentum: 0.9 nesterov: true weight_decay: 0.1",
    "type: OPTIMIZER_TYPE_ADAM betas: [0.9, 0.999] amsgrad: true weight_decay: 0.1",
    "type: OPTIMIZER_TYPE_ADAMW betas: [0.9, 0.999] weight_decay: 0.1",
};

std::span<float> Floats(const Segment& segment) {
  return {reinterpret_cast<float*>(segment.data()), segment.size() / sizeof(float)};
}

// Drives a server with gradients that depend on its guesses, and clips them by the norms that it finds.
class Training {
 public:
  Training(const std::string& optimizer, int window, int shards)
      : window_(window),
        server_(Must(ParameterServer::Create(
            Must(Package::Open(folder_.Write("package", PackageBytes(QuadraticManifest(kWidth), kWidth)))),
            Parse<v1::OptimizerSpec>(optimizer), window, shards))) {
    LeaveThreadsToShards();
  }

  void Round(int accepted) {
    std::vector<StepOutputs> steps(window_);
    for (int i = 0; i < window_; ++i) {
      for (int part = 0; part < 3; ++part) steps[i].push_back(Gradient(*server_.guess(i), step_ + i, part));
    }
    std::vector<Update> updates;
    for (const double squared_norm : server_.Reduce(steps)) {
      scalars_.push_back(squared_norm);
      updates.push_back(
          {.step = step_ + std::ssize(updates), .lr = 0.1, .scale = 9 / std::sqrt(squared_norm), .gradient_norm = 0});
    }
    if (window_ > 1) std::ranges::copy(server_.RollOut(steps, updates), std::back_inserter(scalars_));
    server_.Commit(std::span(steps).first(accepted), std::span(updates).first(accepted));
    if (window_ > 1) server_.ShiftGuesses(accepted, window_);
    step_ += accepted;
  }

  void ResumeFrom(const Training& other) {
    CHECK_OK(WriteCheckpoint(folder_.path() / "checkpoint", {}, other.server_.State()));
    CHECK_OK(server_.Restore(Must(Checkpoint::Open(folder_.path() / "checkpoint")).file));
    step_ = other.step_;
  }

  std::string StateBytes() const { return SafetensorsBytes(server_.State(), {}); }
  std::string_view Snapshot(int guess) const { return server_.guess(guess)->bytes(); }
  const std::vector<double>& scalars() const { return scalars_; }

 private:
  static std::shared_ptr<Segment> Gradient(const Segment& snapshot, int64_t step, int part) {
    auto output = Must(Segment::Create(snapshot.size()));
    std::minstd_rand random(1 + (3 * step) + part);
    for (int64_t i = 0; i < kWidth; ++i) {
      Floats(*output)[i] = Floats(snapshot)[i] + std::uniform_real_distribution<float>(-1, 1)(random);
    }
    Floats(*output)[51 * kTileElements] = static_cast<float>(step);
    return output;
  }

  TempFolder folder_;
  int window_;
  ParameterServer server_;
  int64_t step_ = 0;
  std::vector<double> scalars_;
};

TEST(ParameterServer, OneShardAndThreeGiveTheSameBytes) {
  for (const char* optimizer : kOptimizers) {
    for (const int window : {1, 3}) {
      Training one(optimizer, window, 1);
      Training three(optimizer, window, 3);
      const std::string start = one.StateBytes();
      for (int round = 0; round < kRounds; ++round) {
        one.Round(1 + (round % window));
        three.Round(1 + (round % window));
      }
      EXPECT_FALSE(one.StateBytes() == start);
      EXPECT_TRUE(one.StateBytes() == three.StateBytes()) << optimizer << " at window " << window;
      EXPECT_EQ(one.scalars(), three.scalars());
    }
  }
}

TEST(ParameterServer, CommittingOneStepOfAWindowIsTheStepOfAWindowOfOne) {
  Training plain(kOptimizers[3], 1, 2);
  Training wide(kOptimizers[3], 3, 2);
  for (int round = 0; round < kRounds; ++round) {
    plain.Round(1);
    wide.Round(1);
  }
  EXPECT_TRUE(plain.Snapshot(0) == wide.Snapshot(0));
  EXPECT_FALSE(wide.Snapshot(1) == wide.Snapshot(0));
}

TEST(ParameterServer, TheWindowFillsWithTheLastRolledOutWeights) {
  Training training(kOptimizers[1], 3, 2);
  training.Round(3);
  for (int guess = 1; guess <= 3; ++guess) EXPECT_TRUE(training.Snapshot(guess) == training.Snapshot(0));
}

TEST(ParameterServer, ACheckpointHoldsEverything) {
  for (const char* optimizer : kOptimizers) {
    Training unbroken(optimizer, 3, 1);
    unbroken.Round(2);
    unbroken.Round(1);
    Training resumed(optimizer, 3, 2);
    resumed.ResumeFrom(unbroken);
    unbroken.Round(3);
    resumed.Round(3);
    EXPECT_TRUE(resumed.StateBytes() == unbroken.StateBytes()) << optimizer;
  }
}

}  // namespace
}  // namespace mlctl
