// Finds the columns in data files, and lines them up with a model's inputs.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "core/os/file.h"
#include "mlctl/v1/package.pb.h"
#include "mlctl/v1/spec.pb.h"

namespace mlctl {

// Where each blob is on this machine.
using BlobPaths = std::map<std::string, Path>;

// The columns of the files that a source's `tensors` names, which it adds to `paths`.
absl::StatusOr<v1::Dataset> ColumnsOfFiles(const v1::Value& tensors, BlobPaths& paths);

// The columns of a dataset that the exporter packed.
absl::StatusOr<v1::Dataset> ColumnsOfPack(const Path& path, const std::string& blob);

// Puts named columns in the order of the graph's inputs.
absl::Status Bind(v1::Dataset& dataset, const v1::Graph& graph);

// Looks through bound columns for a label or token that the graph has no class or embedding for.
absl::Status CheckIndices(const v1::Dataset& dataset, const v1::Graph& graph, const BlobPaths& paths);

}  // namespace mlctl
