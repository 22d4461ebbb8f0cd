#include "tests/unit/parsers.h"

#include <gtest/gtest.h>

#include <random>

#include "absl/log/globals.h"

namespace mlctl {
namespace {

constexpr int kMutants = 2000;

std::string Mutate(std::string bytes, std::mt19937& random) {
  for (auto edits = 1 + (random() % 3); edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    const size_t length = 1 + (random() % 12);
    switch (random() % 4) {
      case 0:
        bytes[at] = static_cast<char>(random());
        break;
      case 1:
        bytes[at] = bytes[random() % bytes.size()];
        break;
      case 2:
        bytes.erase(at, length);
        break;
      default:
        bytes.insert(at, bytes.substr(random() % bytes.size(), length));
    }
  }
  return bytes;
}

TEST(Parsers, AcceptTheirSamplesAndSurviveSeededDamage) {
  // Protobuf logs each string that is not UTF-8.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  for (const ParserTarget& target : ParserTargets()) {
    for (const std::string& sample : target.samples) {
      EXPECT_TRUE(target.parse(sample)) << target.name;
      int refused = 0;
      for (int seed = 0; seed < kMutants; ++seed) {
        std::mt19937 random(seed);
        refused += target.parse(Mutate(sample, random)) ? 0 : 1;
      }
      EXPECT_GT(refused, kMutants / 2) << target.name;
    }
  }
}

}  // namespace
}  // namespace mlctl
