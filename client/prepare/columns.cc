#include "client/prepare/columns.h"

#include <algorithm>
#include <cstring>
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

template <class Integer>
absl::Status CheckRange(std::string_view bytes, const v1::Column& column, const v1::Input& input,
                        const v1::IndexRange& range) {
  const int64_t count = std::ssize(bytes) / int64_t{sizeof(Integer)};
  for (int64_t i = 0; i < count; ++i) {
    Integer value = 0;
    std::memcpy(&value, &bytes[i * sizeof value], sizeof value);
    if ((std::cmp_greater_equal(value, 0) && value < range.limit()) ||
        (range.has_ignored() && value == range.ignored()))
      continue;
    const int64_t row = column.fortran_order() ? i % column.shape(0) : i / (count / column.shape(0));
    return absl::InvalidArgumentError(absl::StrCat("in row ", row, ", '", input.name(), "' has the index ",
                                                   int64_t{value}, ", and the model takes 0 to ", range.limit() - 1));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckIndices(const v1::Dataset& dataset, const v1::Graph& graph, const BlobPaths& paths) {
  static const std::map<std::string, decltype(&CheckRange<int64_t>)> kChecks = {
      {"I64", CheckRange<int64_t>},  {"I32", CheckRange<int32_t>},  {"I16", CheckRange<int16_t>},
      {"U32", CheckRange<uint32_t>}, {"U16", CheckRange<uint16_t>}, {"U8", CheckRange<uint8_t>}};
  for (int i = 0; i < dataset.columns_size(); ++i) {
    const v1::Column& column = dataset.columns(i);
    if (!kChecks.contains(column.dtype())) continue;
    for (const v1::IndexRange& range : graph.inputs(i).index_ranges()) {
      ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(paths.at(column.blob())));
      ASSIGN_OR_RETURN(const auto bytes, ArrayIn(file.bytes(), column.offset(), column.dtype(), column.shape()));
      RETURN_IF_ERROR(kChecks.at(column.dtype())(bytes, column, graph.inputs(i), range));
    }
  }
  return absl::OkStatus();
}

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
  ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::OpenAs(path, "mlctl.dataset", /*version=*/1));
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
