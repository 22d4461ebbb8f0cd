#include "worker/executor/dataset.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/index_select.h>

#include <algorithm>
#include <numeric>

#include "absl/status/status_macros.h"
#include "core/files/dtype.h"
#include "core/training/aten.h"

namespace mlctl {
namespace {

// An array in Fortran's order is the transpose of one in C's, with the rows last.
at::Tensor GatherTransposed(TensorView array, std::span<const int64_t> rows) {
  std::ranges::reverse(array.shape);
  std::vector<int64_t> reversed(array.shape.size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const at::Tensor index = at::from_blob(const_cast<int64_t*>(rows.data()), {std::ssize(rows)}, at::kLong);
  return at::index_select(TensorAt(array.bytes.data(), array), -1, index).permute(reversed).contiguous();
}

}  // namespace

absl::StatusOr<Dataset> Dataset::Open(const v1::Dataset& dataset, const BlobFinder& find) {
  Dataset opened;
  for (const v1::Column& column : dataset.columns()) {
    ASSIGN_OR_RETURN(const Path path, find(column.blob()));
    ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(path));
    ASSIGN_OR_RETURN(const std::string_view bytes,
                     ArrayIn(file.bytes(), column.offset(), column.dtype(), column.shape()));
    opened.columns_.push_back({.file = std::move(file),
                               .array = {.name = column.name(),
                                         .dtype = column.dtype(),
                                         .shape = {column.shape().begin(), column.shape().end()},
                                         .bytes = bytes},
                               .type = ScalarTypeOf(column.dtype()),
                               .fortran_order = column.fortran_order()});
  }
  return opened;
}

std::vector<at::Tensor> Dataset::Gather(std::span<const int64_t> rows) const {
  std::vector<at::Tensor> batch;
  for (const Column& column : columns_) {
    if (column.fortran_order) {
      batch.push_back(GatherTransposed(column.array, rows));
      continue;
    }
    std::vector<int64_t> shape = column.array.shape;
    const size_t row_bytes = column.array.bytes.size() / std::exchange(shape[0], std::ssize(rows));
    char* next = static_cast<char*>(batch.emplace_back(at::empty(shape, column.type)).data_ptr());
    for (const int64_t row : rows)
      next = std::ranges::copy(column.array.bytes.substr(row * row_bytes, row_bytes), next).out;
  }
  return batch;
}

}  // namespace mlctl
