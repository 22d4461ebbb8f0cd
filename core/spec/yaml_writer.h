// Writes a protobuf message as the YAML that yaml_reader.h reads back to the same message.
#pragma once

#include <map>
#include <string>

#include "google/protobuf/message.h"

namespace mlctl {

std::string WriteYaml(const google::protobuf::Message& message);

// The fields that differ, a line each: "optimizer.lr: 0.001 → 0.01". Empty where none does.
std::string DescribeDifferences(const google::protobuf::Message& before, const google::protobuf::Message& after);

}  // namespace mlctl
