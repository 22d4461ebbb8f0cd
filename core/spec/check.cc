#include "core/spec/check.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/spec/durations.h"
#include "core/spec/scalars.h"

namespace mlctl {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;
using Fault = std::optional<SpecFault>;

double NumberAt(const Message& message, const FieldDescriptor& field, int index) {
  const Reflection& reflection = *message.GetReflection();
  const auto get = [&](auto single, auto repeated) {
    return static_cast<double>(field.is_repeated() ? (reflection.*repeated)(message, &field, index)
                                                   : (reflection.*single)(message, &field));
  };
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32);
    case FieldDescriptor::CPPTYPE_INT64:
      return get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble);
    default:
      return absl::ToDoubleSeconds(FromProto(
          google::protobuf::DownCastMessage<google::protobuf::Duration>(reflection.GetMessage(message, &field))));
  }
}

Fault CheckRange(double number, const v1::Range& range, const std::string& path) {
  const auto fault = [&](std::string_view relation, double bound) {
    return SpecFault{path, absl::StrCat("must be ", relation, " ", bound, ", not ", number)};
  };
  if (!std::isfinite(number)) return SpecFault{path, "must be finite"};
  if (range.has_min() && number < range.min()) return fault("at least", range.min());
  if (range.has_max() && number > range.max()) return fault("at most", range.max());
  if (range.has_above() && number <= range.above()) return fault("above", range.above());
  if (range.has_below() && number >= range.below()) return fault("below", range.below());
  return std::nullopt;
}

Fault CheckRanges(const Message& message, const std::string& prefix) {
  const Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const std::string path = absl::StrCat(prefix, field->name());
    if (field->options().HasExtension(v1::range)) {
      for (int i = 0; i < (field->is_repeated() ? reflection.FieldSize(message, field) : 1); ++i) {
        const v1::Range& range = field->options().GetExtension(v1::range);
        if (Fault fault = CheckRange(NumberAt(message, *field, i), range, path)) return fault;
      }
    } else if (field->enum_type() != nullptr) {
      const int number = reflection.GetEnumValue(message, field);
      if (number == 0 || field->enum_type()->FindValueByNumber(number) == nullptr) {
        return SpecFault{path, "has a value that this release does not know"};
      }
    } else if (field->message_type() != nullptr && !field->is_repeated()) {
      if (Fault fault = CheckRanges(reflection.GetMessage(message, field), path + ".")) return fault;
    }
  }
  return std::nullopt;
}

Fault CheckFunction(const std::string& reference, const std::string& path) {
  const size_t colon = reference.rfind(':');
  if (colon != std::string::npos && colon > 0 && colon + 1 < reference.size()) return std::nullopt;
  return SpecFault{path,
                   absl::StrCat("must name a file and a function, such as model.py:build, not '", reference, "'")};
}

Fault CheckArgs(const v1::Value& args, const std::string& path) {
  const bool named = std::ranges::all_of(args.mapping().entries(), [](const auto& e) { return e.key().has_text(); });
  if (args.kind_case() == v1::Value::KIND_NOT_SET || (args.has_mapping() && named)) return std::nullopt;
  return SpecFault{path, "must map the function's argument names to values, such as {width: 32}"};
}

bool NamesFiles(const v1::Value& tensors) {
  const auto& items = tensors.list().items();
  const auto& entries = tensors.mapping().entries();
  return (tensors.has_text() || !items.empty() || !entries.empty()) &&
         std::ranges::all_of(items, &v1::Value::has_text) &&
         std::ranges::all_of(entries, [](const auto& e) { return e.key().has_text() && e.value().has_text(); });
}

Fault CheckSource(const v1::DataSource& source, const std::string& path) {
  if (source.has_python()) {
    if (Fault fault = CheckFunction(source.python(), path + ".python")) return fault;
    if (Fault fault = CheckArgs(source.args(), path + ".args")) return fault;
    return source.has_collate() ? CheckFunction(source.collate(), path + ".collate") : std::nullopt;
  }
  if (!source.has_tensors()) return SpecFault{path, "needs python: file.py:function, or tensors: FILE"};
  if (source.has_args() || source.has_collate()) {
    return SpecFault{path + (source.has_args() ? ".args" : ".collate"), "goes with python, not with tensors"};
  }
  if (NamesFiles(source.tensors())) return std::nullopt;
  return SpecFault{path + ".tensors", "must be a file, a list of files, or a mapping from argument names to files"};
}

Fault CheckModel(const v1::ModelSpec& model) {
  if (model.has_python()) {
    if (Fault fault = CheckFunction(model.python(), "model.python")) return fault;
    return CheckArgs(model.args(), "model.args");
  }
  if (!model.has_package()) return SpecFault{"model", "needs python: file.py:function, or package: FILE"};
  if (!model.has_args() && model.eval_modules().empty()) return std::nullopt;
  return SpecFault{model.has_args() ? "model.args" : "model.eval_modules",
                   "was fixed when the package was made, and cannot be given beside model.package"};
}

Fault CheckTraining(const v1::JobSpec& spec) {
  const v1::OptimizerSpec& optimizer = spec.optimizer();
  if (!spec.has_global_batch_size()) return SpecFault{"global_batch_size", "is missing"};
  if (!spec.has_steps() && !spec.has_epochs()) return SpecFault{"steps", "is missing; give steps or epochs"};
  if (spec.micro_batch_size() > spec.global_batch_size()) {
    return SpecFault{"micro_batch_size", absl::StrCat("is over global_batch_size, ", spec.global_batch_size())};
  }
  if (!optimizer.betas().empty() && optimizer.betas_size() != 2) {
    return SpecFault{"optimizer.betas", "must be two numbers, such as [0.9, 0.999]"};
  }
  if (optimizer.nesterov() && (optimizer.momentum() == 0 || optimizer.dampening() != 0)) {
    return SpecFault{"optimizer.nesterov", "needs a momentum above 0 and no dampening"};
  }
  if (spec.schedule().has_steps() && spec.schedule().steps() < spec.schedule().warmup_steps()) {
    return SpecFault{"schedule.steps", "counts the warm-up too, so it cannot be below schedule.warmup_steps"};
  }
  if (spec.slots().has_max() && spec.slots().max() < spec.slots().min()) {
    return SpecFault{"slots.max", absl::StrCat("is below slots.min, ", spec.slots().min())};
  }
  if (spec.validation().ByteSizeLong() > 0 && !spec.data().has_val()) return SpecFault{"validation", "needs data.val"};
  return std::nullopt;
}

}  // namespace

std::vector<std::pair<std::string, std::string>> Alternatives() {
  return {{"steps", "epochs"},
          {"model.python", "model.package"},
          {"data.train.python", "data.train.tensors"},
          {"data.val.python", "data.val.tensors"},
          {"schedule.final_lr", "schedule.final_lr_ratio"}};
}

std::vector<UnreadField> UnreadFields(const v1::JobSpec& spec) {
  std::vector<UnreadField> fields;
  const auto add = [&](const std::string& cause, auto value, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) {
      fields.push_back(
          {.path = absl::StrCat(cause.substr(0, cause.find('.') + 1), name), .cause = cause, .value = EnumWord(value)});
    }
  };
  if (const v1::OptimizerType type = spec.optimizer().type(); type == v1::OPTIMIZER_TYPE_SGD) {
    add("optimizer.type", type, {"betas", "eps", "amsgrad"});
  } else {
    add("optimizer.type", type, {"momentum", "dampening", "nesterov"});
  }
  if (const v1::ScheduleType type = spec.schedule().type(); type == v1::SCHEDULE_TYPE_CONSTANT) {
    add("schedule.type", type, {"steps", "final_lr", "final_lr_ratio"});
  }
  const v1::StrategySpec& strategy = spec.strategy();
  if (strategy.type() == v1::STRATEGY_TYPE_DATA_PARALLEL) {
    add("strategy.type", strategy.type(), {"window", "rule", "tolerance", "threshold", "ema_decay", "aggregate"});
  } else if (strategy.rule() == v1::RULE_GUARDED) {
    add("strategy.rule", strategy.rule(), {"threshold", "ema_decay", "aggregate"});
  } else {
    add("strategy.rule", strategy.rule(), {"tolerance"});
  }
  return fields;
}

bool HasField(const v1::JobSpec& spec, const std::string& path) {
  const Message* message = &spec;
  for (const std::string_view name : absl::StrSplit(path, '.')) {
    const FieldDescriptor* field = message->GetDescriptor()->FindFieldByName(name);
    const Reflection& reflection = *message->GetReflection();
    if (field->is_repeated()) return reflection.FieldSize(*message, field) > 0;
    if (!reflection.HasField(*message, field)) return false;
    if (field->message_type() != nullptr) message = &reflection.GetMessage(*message, field);
  }
  return true;
}

void ClearField(v1::JobSpec& spec, const std::string& path) {
  if (!HasField(spec, path)) return;
  Message* message = &spec;
  const std::vector<std::string_view> names = absl::StrSplit(path, '.');
  for (size_t i = 0; i + 1 < names.size(); ++i) {
    message = message->GetReflection()->MutableMessage(message, message->GetDescriptor()->FindFieldByName(names[i]));
  }
  message->GetReflection()->ClearField(message, message->GetDescriptor()->FindFieldByName(names.back()));
}

Fault CheckSpec(const v1::JobSpec& spec) {
  if (Fault fault = CheckRanges(spec, "")) return fault;
  if (spec.name().size() > kMaxJobNameBytes || std::ranges::any_of(spec.name(), absl::ascii_iscntrl)) {
    return SpecFault{"name", absl::StrCat("must be one line of at most ", kMaxJobNameBytes, " bytes")};
  }
  for (const auto& [one, other] : Alternatives()) {
    if (HasField(spec, one) && HasField(spec, other)) return SpecFault{other, "cannot be given beside " + one};
  }
  for (const auto& [path, cause, value] : UnreadFields(spec)) {
    if (HasField(spec, path)) return SpecFault{path, absl::StrCat("has no meaning where ", cause, " is ", value)};
  }
  if (Fault fault = CheckModel(spec.model())) return fault;
  if (Fault fault = CheckSource(spec.data().train(), "data.train")) return fault;
  if (spec.data().has_val()) {
    if (Fault fault = CheckSource(spec.data().val(), "data.val")) return fault;
  }
  return CheckTraining(spec);
}

}  // namespace mlctl
