#include "worker/graph/arguments.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/List.h>
#include <ATen/core/jit_type.h>

#include <map>

#include "core/training/aten.h"

namespace mlctl {
namespace {

c10::MemoryFormat MemoryFormatOf(const std::string& name) {
  static const std::map<std::string, c10::MemoryFormat> kFormats = {
      {"contiguous_format", c10::MemoryFormat::Contiguous},
      {"preserve_format", c10::MemoryFormat::Preserve},
      {"channels_last", c10::MemoryFormat::ChannelsLast},
      {"channels_last_3d", c10::MemoryFormat::ChannelsLast3d}};
  TORCH_CHECK(kFormats.contains(name), "the memory format '", name, "' is not supported");
  return kFormats.at(name);
}

// A list comes out as a tuple, which has no element type yet.
c10::IValue ValueOf(const v1::Argument& argument, std::span<const c10::IValue> values) {
  switch (argument.kind_case()) {
    case v1::Argument::kNode:
      return values[argument.node()];
    case v1::Argument::kBoolean:
      return argument.boolean();
    case v1::Argument::kInteger:
      return argument.integer();
    case v1::Argument::kNumber:
      return argument.number();
    case v1::Argument::kText:
      return argument.text();
    case v1::Argument::kDtype:
      return ScalarTypeOf(argument.dtype());
    case v1::Argument::kMemoryFormat:
      return MemoryFormatOf(argument.memory_format());
    case v1::Argument::kLayout:
      TORCH_CHECK(argument.layout() == "strided", "the layout '", argument.layout(), "' is not supported");
      return c10::kStrided;
    case v1::Argument::kDevice:
      return c10::Device(c10::kCPU);
    case v1::Argument::kComplex: {
      const auto& parts = argument.complex().items();
      TORCH_CHECK(parts.size() == 2, "a complex number has two parts");
      return c10::complex<double>(ValueOf(parts[0], values).toScalar().toDouble(),
                                  ValueOf(parts[1], values).toScalar().toDouble());
    }
    case v1::Argument::kList: {
      std::vector<c10::IValue> items;
      items.reserve(argument.list().items_size());
      for (const v1::Argument& item : argument.list().items()) items.push_back(ValueOf(item, values));
      return c10::ivalue::Tuple::create(std::move(items));
    }
    case v1::Argument::KIND_NOT_SET:
      break;
  }
  return {};
}

// `length` is that of a list of fixed size, for which one item stands for all.
c10::IValue Convert(c10::IValue value, const c10::Type& type, int length) {
  if (value.isNone()) return value;
  switch (type.kind()) {
    case c10::TypeKind::OptionalType:
      return Convert(std::move(value), *type.containedType(0), length);
    case c10::TypeKind::TensorType:
      return value.isTensor() ? std::move(value) : at::native::wrapped_scalar_tensor(value.toScalar());
    case c10::TypeKind::FloatType:
      return value.toScalar().toDouble();
    case c10::TypeKind::IntType:
      return value.isBool() ? c10::IValue(int64_t{value.toBool()}) : std::move(value);
    case c10::TypeKind::BoolType:
      return value.toScalar().toBool();
    case c10::TypeKind::ListType: {
      const c10::TypePtr element = type.containedType(0);
      c10::impl::GenericList list(element);
      const auto add = [&](const c10::IValue& item) { list.push_back(Convert(item, *element, 1)); };
      if (value.isTuple()) {
        std::ranges::for_each(value.toTupleRef().elements(), add);
      } else if (value.isList()) {
        std::ranges::for_each(value.toListRef(), add);
      } else {
        for (int i = 0; i < length; ++i) add(value);
      }
      return list;
    }
    default:
      return value;
  }
}

}  // namespace

void ForEachUse(const v1::Argument& argument, absl::FunctionRef<void(int)> use) {
  if (argument.has_node()) use(argument.node());
  for (const v1::Argument& item : (argument.has_complex() ? argument.complex() : argument.list()).items()) {
    ForEachUse(item, use);
  }
}

c10::IValue EvaluateArgument(const v1::Argument& argument, const c10::Argument* parameter,
                             std::span<const c10::IValue> values) {
  c10::IValue value = ValueOf(argument, values);
  return parameter == nullptr ? value : Convert(std::move(value), *parameter->type(), parameter->N().value_or(1));
}

}  // namespace mlctl
