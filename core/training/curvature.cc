#include "core/training/curvature.h"

#include <Eigen/Cholesky>
#include <Eigen/Eigenvalues>
#include <algorithm>

#include "core/training/smooth.h"

namespace mlctl {
namespace {

using Vector = Eigen::Matrix<double, kDirections, 1>;
using Matrix = Eigen::Matrix<double, kDirections, kDirections>;

// Lessons come from different batches and weights, so they do not agree exactly.
constexpr double kRidge = 0.7;
// The ridge, and the directions that the model lacks, make it predict too little.
constexpr double kMostGain = 2;
// A kink of the loss gives a change that is nearly square to its shift, and so would give any curvature.
constexpr double kSharpestLesson = 3;

Eigen::Map<const Vector> VectorOf(const Along& along) { return Eigen::Map<const Vector>(along.data()); }

// The nearest matrix with no negative eigenvalue.
Matrix Semidefinite(const double* symmetric) {
  const Eigen::SelfAdjointEigenSolver<Matrix> solver{Matrix(symmetric)};
  return solver.eigenvectors() * solver.eigenvalues().cwiseMax(0).asDiagonal() * solver.eigenvectors().transpose();
}

void SetRowAndColumn(double* symmetric, int index, const Vector& values) {
  Eigen::Map<Matrix> matrix(symmetric);
  matrix.row(index) = values;
  matrix.col(index) = values;
}

}  // namespace

struct Curvature::Matrices {
  Vector Scaled(const Along& products) const { return scales.cwiseProduct(VectorOf(products)); }
  // With no gain and no bound, as multiples of the scaled directions.
  Vector Predict(const Along& products) const { return factors.solve(Scaled(products)); }

  Vector scales;
  // A + ridge, and Y Yᵀ.
  Matrix overlaps;
  Matrix gram;
  Eigen::LLT<Matrix> factors;
};

Curvature::Curvature(v1::Curvature& state) : state_(state), matrices_(std::make_unique<Matrices>()) {
  state.mutable_scales()->resize(kDirections, 0);
  state.mutable_overlaps()->resize(kDirections * kDirections, 0);
  state.mutable_gram()->resize(kDirections * kDirections, 0);
  Factor();
}

Curvature::~Curvature() = default;

void Curvature::Factor() {
  matrices_->scales = Vector(state_.scales().data());
  matrices_->overlaps = Semidefinite(state_.overlaps().data()) + (kRidge * Matrix::Identity());
  matrices_->gram = Semidefinite(state_.gram().data());
  matrices_->factors.compute(matrices_->overlaps);
}

void Curvature::Learn(const LessonMeasures& lesson, double squared_shift, double reach) {
  const Vector predicted = matrices_->Predict(lesson.shift);
  const Vector change = matrices_->Scaled(lesson.change);
  const double squared_prediction = predicted.dot(matrices_->gram * predicted) / squared_shift;
  const double agreement = predicted.dot(change) / squared_shift;
  const double squared_change = lesson.squared_change / squared_shift;
  const bool sound = std::isfinite(squared_prediction + agreement + squared_change);
  if (sound) {
    state_.set_predicted(Smooth(state_.predicted(), squared_prediction));
    state_.set_agreement(Smooth(state_.agreement(), agreement));
    state_.set_measured(Smooth(state_.measured(), squared_change));
  }

  // The shards have replaced the direction either way. One of negative curvature counts for nothing.
  const int index = state_.oldest();
  state_.set_oldest((index + 1) % kDirections);
  double scale = 0;
  Vector overlaps = Vector::Zero();
  Vector gram = Vector::Zero();
  if (sound && lesson.shift_times_change > 0) {
    scale = 1 / std::sqrt(lesson.shift_times_change + (reach * lesson.squared_change / kSharpestLesson));
    overlaps = (scale * matrices_->Scaled(lesson.shift)).cwiseMin(1).cwiseMax(-1);
    overlaps[index] = 1;
    gram = scale * change;
    gram[index] = scale * scale * lesson.squared_change;
  }
  state_.set_scales(index, scale);
  SetRowAndColumn(state_.mutable_overlaps()->mutable_data(), index, overlaps);
  SetRowAndColumn(state_.mutable_gram()->mutable_data(), index, gram);
  Factor();
}

double Curvature::Gain() const {
  return state_.predicted() > 0 ? std::clamp(state_.agreement() / state_.predicted(), 0.0, kMostGain) : 0;
}

double Curvature::Foresight() const {
  const double gain = Gain();
  return gain > 0 ? gain * ((2 * state_.agreement()) - (gain * state_.predicted())) / state_.measured() : 0;
}

// A curvature c becomes c / (1 + c × reach / bound).
Along Curvature::Apply(const Along& products, double times, double bound, double reach) const {
  const double factor = times * Gain();
  const Matrix bounded = matrices_->overlaps + (factor * reach / bound * matrices_->gram);
  Along multiples;
  Eigen::Map<Vector>(multiples.data()) =
      factor * matrices_->scales.cwiseProduct(bounded.llt().solve(matrices_->Scaled(products)));
  return multiples;
}

double Curvature::EquivalentSquaredShift(const Along& products) const {
  const Vector predicted = matrices_->Predict(products);
  return predicted.dot(matrices_->gram * predicted) / state_.predicted();
}

}  // namespace mlctl
