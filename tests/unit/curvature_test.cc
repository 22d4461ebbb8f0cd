#include "core/training/curvature.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <valarray>

namespace mlctl {
namespace {

using Vector = std::valarray<double>;

constexpr size_t kElements = 50;
constexpr double kNoBound = 1e30;

double Dot(const Vector& a, const Vector& b) { return (a * b).sum(); }

// Keeps the directions, as shards would.
class CurvatureTest : public ::testing::TestWithParam<unsigned> {
 protected:
  Vector Random() {
    Vector vector(kElements);
    for (double& value : vector) value = std::normal_distribution()(random_);
    return vector;
  }

  // A diagonal Hessian with three sharp directions.
  static Vector Sharp(const Vector& shift) {
    Vector diagonal(1e-4, kElements);
    diagonal[std::slice(0, 3, 1)] = Vector{0.3, 0.2, 0.1};
    return diagonal * shift;
  }

  Along Products(const Vector& vector) const {
    Along products;
    for (int i = 0; i < kDirections; ++i) products[i] = Dot(directions_[i], vector);
    return products;
  }

  void Teach(const Vector& shift, const Vector& change) {
    const int replaced = state_.oldest();
    model_.Learn({.shift_times_change = Dot(shift, change),
                  .squared_change = Dot(change, change),
                  .shift = Products(shift),
                  .change = Products(change)},
                 Dot(shift, shift), /*reach=*/1);
    directions_[replaced] = change;
  }

  void TeachSharp(double times = 1) {
    for (int i = 0; i < 3 * kDirections; ++i) {
      const Vector shift = Random();
      Teach(shift, times * Sharp(shift));
    }
  }

  Vector Predict(const Vector& shift, double bound = kNoBound) const {
    const Along multiples = model_.Apply(Products(shift), 1, bound, /*reach=*/1);
    Vector change(kElements);
    for (int i = 0; i < kDirections; ++i) change += multiples[i] * directions_[i];
    return change;
  }

  std::mt19937 random_{GetParam()};
  std::vector<Vector> directions_{kDirections, Vector(kElements)};
  v1::Curvature state_;
  Curvature model_{state_};
};

TEST_P(CurvatureTest, LearnsTheSharpDirections) {
  EXPECT_EQ(std::abs(Predict(Random())).max(), 0);
  TeachSharp();
  EXPECT_GT(model_.Foresight(), 0.9);
  // The gain is fitted to the mean square, so that is what it answers for.
  double misses = 0;
  double changes = 0;
  for (int i = 0; i < 100; ++i) {
    const Vector shift = Random();
    const Vector miss = Predict(shift) - Sharp(shift);
    misses += Dot(miss, miss);
    changes += Dot(Sharp(shift), Sharp(shift));
  }
  EXPECT_LT(misses, 0.05 * changes);
}

TEST_P(CurvatureTest, ForeseesLittleOfLessonsThatHaveNothingInCommon) {
  for (int i = 0; i < 3 * kDirections; ++i) {
    const Vector shift = Random();
    Teach(shift, (0.001 * shift) + (0.1 * Random()));
  }
  EXPECT_LT(model_.Foresight(), 0.05);
}

TEST_P(CurvatureTest, NoLessonTakesItPastItsBoundOrBelowZero) {
  TeachSharp(/*times=*/1000);
  for (int i = 0; i < kDirections / 2; ++i) Teach(Random(), 10.0 * Random());
  Vector vector = Random();
  for (int i = 0; i < 100; ++i) {
    vector /= std::sqrt(Dot(vector, vector));
    const Vector change = Predict(vector, /*bound=*/0.5);
    EXPECT_GE(Dot(vector, change), 0);
    vector = change;
  }
  EXPECT_GT(std::sqrt(Dot(vector, vector)), 0.25);
  EXPECT_LT(std::sqrt(Dot(vector, vector)), 0.55);
}

TEST_P(CurvatureTest, ALessonThatIsNotFiniteOrHasNoShiftCountsForNothing) {
  TeachSharp();
  const double foresight = model_.Foresight();
  Teach(Vector(kElements), Vector(kElements));
  Teach(Vector(INFINITY, kElements), Random());
  EXPECT_EQ(model_.Foresight(), foresight);
  EXPECT_TRUE(std::isfinite(Predict(Random()).sum()));
}

INSTANTIATE_TEST_SUITE_P(Seeds, CurvatureTest, ::testing::Range(1U, 6U));

}  // namespace
}  // namespace mlctl
