// Values that nobody can guess: tokens, ids, temporary names.
#pragma once

#include <string>
#include <string_view>

namespace mlctl {

std::string RandomHex(int bytes);

// Takes the same time wherever the two differ.
bool SameSecret(std::string_view a, std::string_view b);

}  // namespace mlctl
