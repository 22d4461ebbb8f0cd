// libFuzzer's entry points. MLCTL_FUZZ_TARGET names the parser, and the last argument is the corpus, which
// gets that parser's samples.
#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "core/os/file.h"
#include "tests/unit/parsers.h"

namespace {

const mlctl::ParserTarget& Target() {
  static const std::vector<mlctl::ParserTarget> kTargets = mlctl::ParserTargets();
  const char* name = std::getenv("MLCTL_FUZZ_TARGET");
  const auto found = std::ranges::find(kTargets, name != nullptr ? name : "", &mlctl::ParserTarget::name);
  CHECK(found != kTargets.end()) << "MLCTL_FUZZ_TARGET must name a parser of parsers.cc";
  return *found;
}

}  // namespace

// NOLINTBEGIN: the names and signatures are libFuzzer's.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const mlctl::Path corpus = (*argv)[*argc - 1];
  for (size_t i = 0; std::filesystem::is_directory(corpus) && i < Target().samples.size(); ++i) {
    CHECK_OK(mlctl::WriteFile(corpus / absl::StrCat("sample", i), Target().samples[i]));
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Target().parse({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND
