// Python's own operations, which a graph uses on sizes and on an operator's several results.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <span>
#include <string>

namespace mlctl {

using Builtin = std::function<c10::IValue(std::span<const c10::IValue>)>;

// By a name from package.proto. Throws on any other.
Builtin FindBuiltin(const std::string& name);

}  // namespace mlctl
