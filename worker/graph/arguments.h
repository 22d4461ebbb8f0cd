// Turns a node's arguments into the values that the dispatcher takes.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <span>

#include "absl/functional/function_ref.h"
#include "mlctl/v1/package.pb.h"

namespace mlctl {

// Calls `use` with each node that the argument refers to.
void ForEachUse(const v1::Argument& argument, absl::FunctionRef<void(int)> use);

// The argument's value, given those of the earlier nodes. It is converted for `parameter` as Python's
// bindings would: a number for a tensor, an integer for a float, one size for a list of them. A builtin
// has no parameter.
c10::IValue EvaluateArgument(const v1::Argument& argument, const c10::Argument* parameter,
                             std::span<const c10::IValue> values);

}  // namespace mlctl
