// A model of the loss's Hessian H, of low rank, from the last few lessons.
//
// A lesson is a shift s of the weights and the change y = H s of one batch's gradient. The shards keep the
// changes as their directions, Y. With each pair scaled so that s·y = 1, and the overlaps A = S Yᵀ, the model
// is Nyström's: H ≈ gain × Yᵀ (A + ridge)⁻¹ Y. Only the products of the vectors are kept here.
#pragma once

#include <memory>

#include "core/training/move.h"
#include "mlctl/v1/speculation.pb.h"

namespace mlctl {

// `reach` is how far the optimizer moves in a step for a unit of gradient, so that reach × curvature has no
// unit. The optimizer itself is unstable where that is above 2 to 4. Not thread-safe.
class Curvature {
 public:
  // `state` must outlive the model.
  explicit Curvature(v1::Curvature& state);
  ~Curvature();

  // Checks the model against the lesson, which sets the gain, and then takes it in place of the oldest.
  void Learn(const LessonMeasures& lesson, double squared_shift, double reach);

  // The part of the lessons' squared changes that the model foresaw.
  double Foresight() const;

  // `times` × H v as multiples of the directions, given Y v. No curvature in it exceeds `bound` / `reach`.
  Along Apply(const Along& products, double times, double bound, double reach) const;

  // The squared length of a shift, typical of the lessons, that H would take as far as it takes v.
  double EquivalentSquaredShift(const Along& products) const;

 private:
  struct Matrices;

  double Gain() const;
  void Factor();

  v1::Curvature& state_;
  // Derived from the state.
  std::unique_ptr<Matrices> matrices_;
};

}  // namespace mlctl
