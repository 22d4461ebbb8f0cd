#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string_view>

#include "mlctl/v1/package.pb.h"

namespace mlctl {

// The operator of a node that has one, if this LibTorch has it.
std::optional<c10::OperatorHandle> FindOperator(const v1::Node& node);

// Whether the graph computes the same however the results of this operator lie in memory. It does not if
// it reads their strides, or writes in place to what is a view under some strides and a copy under others.
bool IgnoresStridesOf(std::string_view op, const v1::Graph& graph);

}  // namespace mlctl
