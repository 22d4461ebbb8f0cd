// The parsers written here, as targets for bytes of any kind. The seeded test in parsers_test.cc and the
// coverage-guided fuzzer in fuzzer.cc both drive them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace mlctl {

struct ParserTarget {
  std::string name;
  // Inputs that it accepts.
  std::vector<std::string> samples;
  // Returns whether the input was accepted. It must not crash, and checks what else must hold.
  bool (*parse)(std::string_view bytes);
};

std::vector<ParserTarget> ParserTargets();

}  // namespace mlctl
