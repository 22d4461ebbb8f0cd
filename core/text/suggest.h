// Finds the name that a user probably meant.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace mlctl {

// The name that `typed` is a slip of the fingers for, if there is one.
std::optional<std::string> Nearest(std::string_view typed, std::span<const std::string> names);

// "did you mean 'steps'?", or else all the names.
std::string Suggest(std::string_view typed, std::span<const std::string> names);

}  // namespace mlctl
