#include "client/prepare/columns.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/prepare/npy.h"
#include "core/files/blob_store.h"
#include "core/files/dtype.h"
#include "core/files/safetensors.h"

namespace mlctl {
namespace {

v1::Column ColumnOf(const SafetensorsFile& file, const TensorView& tensor) {
  v1::Column column;
  column.set_name(tensor.name);
  column.set_offset(file.OffsetOf(tensor));
  column.set_dtype(tensor.dtype);
  column.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  return column;
}

// Adds the file's columns. `name` replaces that of its only one.
absl::Status AddFile(const Path& path, const std::string& name, v1::Dataset& dataset, BlobPaths& paths) {
  ASSIGN_OR_RETURN(const MappedFile mapped, MappedFile::Open(path));
  std::vector<v1::Column> columns;
  if (IsNpy(mapped.bytes())) {
    ASSIGN_OR_RETURN(columns.emplace_back(), ReadNpyHeader(mapped.bytes()),
                     _.SetPrepend() << "cannot read " << path.string() << ": ");
  } else if (path.extension() == ".npz" || path.extension() == ".npy") {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), " is not a .npy file; write each array with numpy.save"));
  } else {
    ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(path));
    for (const TensorView& tensor : std::views::values(file.tensors())) columns.push_back(ColumnOf(file, tensor));
  }
  if (columns.empty() || (!name.empty() && columns.size() > 1)) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " holds ", columns.size(), " tensors",
                                                   name.empty() ? "" : absl::StrCat(", and '", name, "' takes one")));
  }
  const std::string blob = Sha256(mapped.bytes());
  paths[blob] = path;
  for (v1::Column& column : columns) {
    if (column.shape().empty() || column.shape(0) == 0) {
      return absl::InvalidArgumentError(absl::StrCat(path.string(), " holds an array with no rows: ", column.name(),
                                                     " ", DescribeArray(column.dtype(), column.shape())));
    }
    column.set_blob(blob);
    if (!name.empty()) column.set_name(name);
    *dataset.add_columns() = std::move(column);
  }
  return absl::OkStatus();
}

absl::Status CheckAgreement(const v1::Dataset& dataset, const BlobPaths& paths) {
  const auto describe = [&](const v1::Column& column) {
    const std::string file = paths.at(column.blob()).filename();
    return column.name().empty() ? file : absl::StrCat("'", column.name(), "' of ", file);
  };
  const v1::Column& first = dataset.columns(0);
  std::set<std::string> names;
  for (const v1::Column& column : dataset.columns()) {
    if (column.shape(0) != first.shape(0)) {
      return absl::InvalidArgumentError(absl::StrCat(describe(first), " has ", first.shape(0), " rows, and ",
                                                     describe(column), " has ", column.shape(0)));
    }
    if (column.name().empty() != first.name().empty()) {
      return absl::InvalidArgumentError("a list cannot mix .npy and safetensors files; name each: {x: x.npy, …}");
    }
    if (!column.name().empty() && !names.insert(column.name()).second) {
      return absl::InvalidArgumentError(absl::StrCat("two files hold a column '", column.name(), "'"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Dataset> ColumnsOfFiles(const v1::Value& tensors, BlobPaths& paths) {
  v1::Dataset dataset;
  if (tensors.has_text()) RETURN_IF_ERROR(AddFile(tensors.text(), "", dataset, paths));
  for (const v1::Value& item : tensors.list().items()) RETURN_IF_ERROR(AddFile(item.text(), "", dataset, paths));
  for (const v1::Value::Entry& entry : tensors.mapping().entries()) {
    RETURN_IF_ERROR(AddFile(entry.value().text(), entry.key().text(), dataset, paths));
  }
  RETURN_IF_ERROR(CheckAgreement(dataset, paths));
  return dataset;
}

absl::StatusOr<v1::Dataset> ColumnsOfPack(const Path& path, const std::string& blob) {
  ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::OpenAs(path, "mlctl.dataset", "1"));
  const bool positional = file.metadata("positional") == "true";
  v1::Dataset dataset;
  for (const std::string& name : std::views::keys(file.tensors())) {
    ASSIGN_OR_RETURN(const TensorView tensor, file.Find(positional ? absl::StrCat(dataset.columns_size()) : name));
    v1::Column& column = *dataset.add_columns() = ColumnOf(file, tensor);
    column.set_blob(blob);
    if (positional) column.clear_name();
  }
  return dataset;
}

absl::Status Bind(v1::Dataset& dataset, const v1::Graph& graph) {
  auto& columns = *dataset.mutable_columns();
  if (columns[0].name().empty()) return absl::OkStatus();
  std::vector<std::string> wanted;
  std::vector<std::string> given;
  for (const v1::Input& input : graph.inputs()) wanted.push_back(input.name());
  for (const v1::Column& column : columns) given.push_back(column.name());
  if (!std::ranges::is_permutation(wanted, given)) {
    return absl::InvalidArgumentError(absl::StrCat("the model takes ", absl::StrJoin(wanted, ", "),
                                                   ", and the data has ", absl::StrJoin(given, ", ")));
  }
  for (int i = 0; i < columns.size(); ++i) {
    columns.SwapElements(i,
                         static_cast<int>(std::ranges::find(columns, wanted[i], &v1::Column::name) - columns.begin()));
  }
  return absl::OkStatus();
}

}  // namespace mlctl
