#include "core/spec/job_file.h"

#include <cstdlib>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace mlctl {

absl::Status ApplyOverrides(std::span<const std::string> overrides, v1::JobSpec& spec, Origins& origins) {
  Origins overridden;
  for (const std::string& assignment : overrides) RETURN_IF_ERROR(ApplyOverride(assignment, spec, overridden));
  const auto rule_out = [&](const std::string& cause, const std::string& field) {
    if (overridden.contains(cause) && HasField(spec, cause) && !overridden.contains(field)) ClearField(spec, field);
  };
  for (const auto& [one, other] : Alternatives()) {
    rule_out(one, other);
    rule_out(other, one);
  }
  rule_out("model.package", "model.args");
  rule_out("model.package", "model.eval_modules");
  for (const std::string source : {"data.train", "data.val"}) {
    rule_out(source + ".tensors", source + ".args");
    rule_out(source + ".tensors", source + ".collate");
  }
  for (const UnreadField& field : UnreadFields(spec)) rule_out(field.cause, field.path);
  overridden.merge(origins);
  origins = std::move(overridden);
  return absl::OkStatus();
}

void ForEachPath(v1::JobSpec& spec, absl::FunctionRef<Path(const std::string& field, const Path&)> replace) {
  const auto visit = [&](const std::string& field, std::string& text, bool has_function) {
    const size_t end = has_function ? text.rfind(':') : text.size();
    text.replace(0, end, replace(field, text.substr(0, end)).string());
  };
  const auto visit_source = [&](const std::string& field, v1::DataSource& source) {
    if (source.has_python()) visit(field + ".python", *source.mutable_python(), true);
    if (source.has_collate()) visit(field + ".collate", *source.mutable_collate(), true);
    if (!source.has_tensors()) return;
    v1::Value& tensors = *source.mutable_tensors();
    const auto visit_file = [&](v1::Value& file) { visit(field + ".tensors", *file.mutable_text(), false); };
    if (tensors.has_text()) {
      visit_file(tensors);
    } else if (tensors.has_list()) {
      for (v1::Value& item : *tensors.mutable_list()->mutable_items()) visit_file(item);
    } else {
      for (v1::Value::Entry& entry : *tensors.mutable_mapping()->mutable_entries()) visit_file(*entry.mutable_value());
    }
  };
  v1::ModelSpec& model = *spec.mutable_model();
  if (model.has_python()) visit("model.python", *model.mutable_python(), true);
  if (model.has_package()) visit("model.package", *model.mutable_package(), false);
  visit_source("data.train", *spec.mutable_data()->mutable_train());
  if (spec.data().has_val()) visit_source("data.val", *spec.mutable_data()->mutable_val());
}

absl::StatusOr<JobFile> JobFile::Load(const Path& path, std::span<const std::string> overrides) {
  JobFile job;
  job.path_ = path;
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxYamlBytes));
  RETURN_IF_ERROR(ReadYaml(text, path.string(), job.spec_, job.origins_));
  RETURN_IF_ERROR(ApplyOverrides(overrides, job.spec_, job.origins_));
  if (const std::optional<SpecFault> fault = CheckSpec(job.spec_)) return job.Locate(*fault);
  if (job.spec_.name().empty()) {
    const Path whole = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
    job.spec_.set_name(whole.stem() == "job" ? whole.parent_path().filename().string() : whole.stem().string());
  }
  job.AnchorPaths();
  return job;
}

void JobFile::AnchorPaths() {
  const Path folder = std::filesystem::absolute(path_).parent_path();
  ForEachPath(spec_, [&](const std::string& field, Path file) {
    if (const char* home = std::getenv("HOME"); home != nullptr && file.string().starts_with("~/")) {
      file = Path(home) / file.string().substr(2);
    }
    // The file itself may be a link whose own name and folder matter, as in a model hub's cache.
    std::error_code ignored;
    const Path whole = folder / file;
    return files_
        .emplace_back(field, std::filesystem::weakly_canonical(whole.parent_path(), ignored) / whole.filename())
        .path;
  });
}

absl::Status JobFile::CheckFiles() const {
  for (const auto& [field, path] : files_) {
    std::error_code ignored;
    if (std::filesystem::is_regular_file(path, ignored)) continue;
    const bool exists = std::filesystem::exists(path, ignored);
    return Locate(
        {field, absl::StrCat("names ", path.string(), exists ? ", which is not a file" : ", which does not exist",
                             " (paths are relative to the job file)")});
  }
  return absl::OkStatus();
}

absl::Status JobFile::Locate(const SpecFault& fault) const {
  std::string section = fault.field;
  while (!origins_.contains(section) && section.find('.') != std::string::npos) section.erase(section.rfind('.'));
  const auto origin = origins_.find(section);
  return absl::InvalidArgumentError(
      absl::StrCat(origin != origins_.end() ? origin->second : path_.string(), ": ", fault.field, " ", fault.text));
}

}  // namespace mlctl
