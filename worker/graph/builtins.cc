#include "worker/graph/builtins.h"

#include <c10/util/generic_math.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace mlctl {
namespace {

using c10::IValue;
using Arguments = std::span<const IValue>;

bool IsWhole(const IValue& value) { return value.isInt() || value.isBool(); }
double Real(const IValue& value) { return value.toScalar().toDouble(); }
int64_t Whole(const IValue& value) { return value.toScalar().toLong(); }

// Python's integers have no limit. These throw where 64 bits do not hold the result.
IValue Narrow(__int128 value) {
  TORCH_CHECK(value >= std::numeric_limits<int64_t>::min() && value <= std::numeric_limits<int64_t>::max(),
              "an integer is too large");
  return static_cast<int64_t>(value);
}
IValue Narrow(double value) { return value; }
IValue Narrow(bool value) { return value; }

template <class Number>
Number Divisor(Number number) {
  TORCH_CHECK(number != 0, "division by zero");
  return number;
}

// Both round towards minus infinity, as Python's do.
__int128 FloorDivide(__int128 a, __int128 b) { return (a / Divisor(b)) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }
double FloorDivide(double a, double b) { return c10::div_floor_floating(a, Divisor(b)); }

IValue Power(const IValue& base, const IValue& exponent) {
  if (!IsWhole(base) || !IsWhole(exponent) || Whole(exponent) < 0) return std::pow(Real(base), Real(exponent));
  // Beyond 64 only 0, 1 and -1 fit, and for them only the parity matters.
  const int64_t times = Whole(exponent) > 64 ? 64 + (Whole(exponent) % 2) : Whole(exponent);
  IValue result = 1;
  for (int64_t i = 0; i < times; ++i) result = Narrow(__int128{Whole(result)} * Whole(base));
  return result;
}

IValue GetItem(const IValue& sequence, const IValue& index) {
  const c10::ArrayRef<IValue> items =
      sequence.isTuple() ? sequence.toTupleRef().elements().asArrayRef() : sequence.toListRef();
  return items.at(index.toInt() < 0 ? index.toInt() + std::ssize(items) : index.toInt());
}

template <size_t kCount, class Function>
Builtin Taking(Function function) {
  return [function](Arguments arguments) -> IValue {
    TORCH_CHECK(arguments.size() == kCount, "it takes ", kCount, " arguments");
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return function(arguments[kIndex]...);
    }(std::make_index_sequence<kCount>());
  };
}

// On integers if both are, else on floats.
template <class Function>
Builtin Binary(Function function) {
  return Taking<2>([function](const IValue& a, const IValue& b) {
    return IsWhole(a) && IsWhole(b) ? Narrow(function(__int128{Whole(a)}, __int128{Whole(b)}))
                                    : Narrow(function(Real(a), Real(b)));
  });
}

template <class Function>
Builtin Unary(Function function) {
  return Taking<1>([function](const IValue& a) {
    return IsWhole(a) ? Narrow(function(__int128{Whole(a)})) : Narrow(function(Real(a)));
  });
}

Builtin Rounding(double (*round)(double)) {
  return Taking<1>([round](const IValue& a) { return Whole(IsWhole(a) ? a : IValue(round(Real(a)))); });
}

template <class Function>
Builtin Bitwise(Function function) {
  return Taking<2>([function](const IValue& a, const IValue& b) {
    const int64_t bits = function(Whole(a), Whole(b));
    return a.isBool() && b.isBool() ? IValue(bits != 0) : IValue(bits);
  });
}

}  // namespace

Builtin FindBuiltin(const std::string& name) {
  static const std::map<std::string, Builtin> kBuiltins = {
      {"getitem", Taking<2>(GetItem)},
      {"add", Binary(std::plus())},
      {"sub", Binary(std::minus())},
      {"mul", Binary(std::multiplies())},
      {"truediv", Taking<2>([](const IValue& a, const IValue& b) { return Real(a) / Divisor(Real(b)); })},
      {"floordiv", Binary([](auto a, auto b) { return FloorDivide(a, b); })},
      {"mod", Binary([](auto a, auto b) { return a - (b * FloorDivide(a, b)); })},
      {"pow", Taking<2>(Power)},
      {"min", Binary([](auto a, auto b) { return std::min(a, b); })},
      {"max", Binary([](auto a, auto b) { return std::max(a, b); })},
      {"neg", Unary(std::negate())},
      {"abs", Unary([](auto a) { return a < 0 ? -a : a; })},
      {"sqrt", Taking<1>([](const IValue& a) { return std::sqrt(Real(a)); })},
      {"floor", Rounding(std::floor)},
      {"ceil", Rounding(std::ceil)},
      {"trunc", Rounding(std::trunc)},
      {"round", Rounding(std::nearbyint)},
      {"float", Taking<1>(Real)},
      {"eq", Binary(std::equal_to())},
      {"ne", Binary(std::not_equal_to())},
      {"lt", Binary(std::less())},
      {"le", Binary(std::less_equal())},
      {"gt", Binary(std::greater())},
      {"ge", Binary(std::greater_equal())},
      {"and", Bitwise(std::bit_and())},
      {"or", Bitwise(std::bit_or())},
      {"not", Taking<1>([](const IValue& a) { return Real(a) == 0; })},
      {"ite", Taking<3>([](const IValue& a, const IValue& b, const IValue& c) { return Real(a) != 0 ? b : c; })},
  };
  TORCH_CHECK(kBuiltins.contains(name), "there is no such builtin");
  return kBuiltins.at(name);
}

}  // namespace mlctl
