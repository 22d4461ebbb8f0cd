#include "client/prepare/prepare.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/export/exporter.h"
#include "core/spec/resolve.h"

namespace mlctl {
namespace {

class Preparer {
 public:
  Preparer(const JobFile& file, Exporter& exporter) : file_(file), spec_(file.spec()), exporter_(exporter) {}

  absl::StatusOr<PreparedJob> Run() && {
    RETURN_IF_ERROR(file_.CheckFiles());
    v1::JobDefinition& job = job_.definition;
    *job.mutable_spec() = spec_;
    ASSIGN_OR_RETURN(*job.mutable_train(), ReadSource("data.train", spec_.data().train()));
    if (spec_.data().has_val()) {
      ASSIGN_OR_RETURN(*job.mutable_val(), ReadSource("data.val", spec_.data().val()));
    }
    ASSIGN_OR_RETURN(*job.mutable_package(), spec_.model().has_python() ? ExportModel() : ReadPackage());
    ASSIGN_OR_RETURN(job_.package, Package::Open(job_.paths.at(job.package())));

    const v1::Package& model = job_.package->manifest();
    RETURN_IF_ERROR(Blame("data.train", Bind(*job.mutable_train(), model.train())));
    if (job.has_val() && model.has_eval()) RETURN_IF_ERROR(Blame("data.val", Bind(*job.mutable_val(), model.eval())));
    if (const auto fault = CheckDefinition(job, model)) return file_.Locate(*fault);
    // The exporter has looked at the data that it was given.
    if (spec_.model().has_package()) {
      RETURN_IF_ERROR(Blame("data.train", CheckIndices(job.train(), model.train(), job_.paths)));
      RETURN_IF_ERROR(Blame("data.val", CheckIndices(job.val(), model.eval(), job_.paths)));
    }
    Resolve(job, model);
    return std::move(job_);
  }

 private:
  absl::Status Blame(const std::string& field, const absl::Status& status) const {
    return status.ok() ? status : file_.Locate({field, absl::StrCat("cannot be used: ", status.message())});
  }

  absl::StatusOr<std::string> Export(const std::string& field, v1::ExportRequest request, std::string_view activity) {
    request.set_seed(spec_.seed());
    const absl::StatusOr<Exporter::Result> result = exporter_.Run(std::move(request), activity);
    RETURN_IF_ERROR(Blame(field, result.status()));
    job_.paths[result->blob] = result->path;
    job_.sources.insert(result->sources.begin(), result->sources.end());
    return result->blob;
  }

  absl::StatusOr<v1::Dataset> ReadSource(const std::string& field, const v1::DataSource& source) {
    if (source.has_tensors()) {
      absl::StatusOr<v1::Dataset> columns = ColumnsOfFiles(source.tensors(), job_.paths);
      RETURN_IF_ERROR(Blame(field, columns.status()));
      return columns;
    }
    v1::ExportRequest request;
    *request.mutable_pack() = source;
    ASSIGN_OR_RETURN(const std::string blob, Export(field, std::move(request), "packing " + field));
    return ColumnsOfPack(job_.paths.at(blob), blob);
  }

  absl::StatusOr<std::string> ExportModel() {
    v1::ExportRequest request;
    v1::TraceRequest& trace = *request.mutable_trace();
    *trace.mutable_model() = spec_.model();
    *trace.mutable_train() = job_.definition.train();
    if (job_.definition.has_val()) *trace.mutable_val() = job_.definition.val();
    for (const auto& [blob, path] : job_.paths) (*trace.mutable_paths())[blob] = path.string();
    return Export("model", std::move(request), "exporting the model");
  }

  absl::StatusOr<std::string> ReadPackage() {
    const Path path = spec_.model().package();
    if (const absl::Status opened = Package::Open(path).status(); !opened.ok()) {
      return file_.Locate({"model.package", absl::StrCat("must be a file from `mlctl package`: ", opened.message())});
    }
    ASSIGN_OR_RETURN(std::string blob, HashFile(path));
    job_.paths[blob] = path;
    return blob;
  }

  const JobFile& file_;
  const v1::JobSpec& spec_;
  Exporter& exporter_;
  PreparedJob job_;
};

}  // namespace

absl::StatusOr<PreparedJob> Prepare(const JobFile& file, Exporter& exporter) { return Preparer(file, exporter).Run(); }

absl::StatusOr<PreparedJob> Prepare(const JobFile& file) {
  Exporter exporter;
  return Prepare(file, exporter);
}

}  // namespace mlctl
