#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <vector>

#include "core/files/safetensors.h"
#include "mlctl/v1/package.pb.h"

namespace mlctl {

// Gives the path of a blob on this machine.
using BlobFinder = std::function<absl::StatusOr<Path>(const std::string&)>;

// Columns in memory-mapped files. Immutable.
class Dataset {
 public:
  static absl::StatusOr<Dataset> Open(const v1::Dataset& dataset, const BlobFinder& find);

  // A contiguous tensor for each column.
  std::vector<at::Tensor> Gather(std::span<const int64_t> rows) const;

 private:
  struct Column {
    MappedFile file;
    TensorView array;
    at::ScalarType type;
    bool fortran_order;
  };

  std::vector<Column> columns_;
};

}  // namespace mlctl
