#include "core/files/dtype.h"

#include <array>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace mlctl {

std::span<const Dtype> Dtypes() {
  static constexpr auto kDtypes = std::to_array<Dtype>({
      {"F32", "float32", "f4", 4},
      {"F64", "float64", "f8", 8},
      {"F16", "float16", "f2", 2},
      {"BF16", "bfloat16", "", 2},
      {"I64", "int64", "i8", 8},
      {"I32", "int32", "i4", 4},
      {"I16", "int16", "i2", 2},
      {"I8", "int8", "i1", 1},
      {"U64", "uint64", "u8", 8},
      {"U32", "uint32", "u4", 4},
      {"U16", "uint16", "u2", 2},
      {"U8", "uint8", "u1", 1},
      {"BOOL", "bool", "b1", 1},
      {"C64", "complex64", "c8", 8},
      {"C128", "complex128", "c16", 16},
  });
  return kDtypes;
}

absl::StatusOr<Dtype> FindDtype(std::string_view name) {
  for (const Dtype& dtype : Dtypes()) {
    if (dtype.name == name) return dtype;
  }
  return absl::InvalidArgumentError(absl::StrCat("the dtype '", name, "' is not supported"));
}

absl::StatusOr<int64_t> ArrayBytes(std::string_view dtype, std::span<const int64_t> shape) {
  ASSIGN_OR_RETURN(const Dtype element, FindDtype(dtype));
  int64_t bytes = element.bytes;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      return absl::InvalidArgumentError(absl::StrCat("no array can be ", DescribeArray(dtype, shape)));
    }
  }
  return bytes;
}

absl::StatusOr<std::string_view> ArrayIn(std::string_view file, int64_t offset, std::string_view dtype,
                                         std::span<const int64_t> shape) {
  ASSIGN_OR_RETURN(const int64_t bytes, ArrayBytes(dtype, shape));
  if (offset < 0 || offset > std::ssize(file) - bytes) {
    return absl::InvalidArgumentError(absl::StrCat("the file is too short for its ", DescribeArray(dtype, shape)));
  }
  return file.substr(offset, bytes);
}

std::string DescribeArray(std::string_view dtype, std::span<const int64_t> shape) {
  const absl::StatusOr<Dtype> known = FindDtype(dtype);
  return absl::StrCat(known.ok() ? known->torch_name : dtype, " [", absl::StrJoin(shape, ", "), "]");
}

}  // namespace mlctl
