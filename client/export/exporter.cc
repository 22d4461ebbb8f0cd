#include "client/export/exporter.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <iostream>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "core/os/machine.h"
#include "google/protobuf/json/json.h"

namespace mlctl {
namespace {

constexpr int kRequestFd = 3;
constexpr absl::Duration kAwaitExit = absl::Seconds(2);

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

absl::StatusOr<std::string> FindPython() {
  std::string name = Variable("MLCTL_PYTHON").empty() ? "python3" : Variable("MLCTL_PYTHON");
  if (name.find('/') != std::string::npos) return name;
  for (const std::string_view folder : absl::StrSplit(Variable("PATH"), ':')) {
    if (const Path path = Path(folder) / name; access(path.c_str(), X_OK) == 0) return path.string();
  }
  return absl::NotFoundError(absl::StrCat("this job needs Python with PyTorch, and there is no ", name,
                                          " on PATH; MLCTL_PYTHON can name another"));
}

Path Script() { return InstalledFile("lib/mlctl/mlctl_export/__main__.py"); }

// All that decides an export before it reads anything.
std::string KeyOf(v1::ExportRequest request, const std::string& python) {
  if (request.has_trace()) request.mutable_trace()->clear_paths();
  const std::string parts[] = {request.SerializeAsString(),
                               python,
                               std::filesystem::canonical(Script()),
                               std::filesystem::current_path(),
                               Variable("PYTHONPATH"),
                               Variable("PYTHONHOME"),
                               Variable("PYENV_VERSION")};
  std::string hashes;
  for (const std::string& part : parts) hashes += Sha256(part);
  return Sha256(hashes);
}

}  // namespace

Exporter::~Exporter() {
  // The end of its input tells Python to clean up.
  socket_ = Fd();
  if (python_) python_->Wait(kAwaitExit);
  std::error_code ignored;
  if (!scratch_.empty()) std::filesystem::remove_all(scratch_, ignored);
}

absl::StatusOr<Exporter::Result> Exporter::Run(v1::ExportRequest request, std::string_view activity) {
  ASSIGN_OR_RETURN(const std::string python, FindPython());
  ASSIGN_OR_RETURN(const ExportCache cache, ExportCache::Open(UserCacheFolder() / "exports"));
  const std::string key = KeyOf(request, python);
  std::optional<v1::CachedExport> entry = cache.Find(key);
  if (!entry) {
    std::cerr << activity << '\n';
    const absl::Time started = absl::Now();
    if (!python_) {
      ASSIGN_OR_RETURN(scratch_, cache.MakeScratchFolder());
      RETURN_IF_ERROR(StartPython(python));
    }
    request.set_output(scratch_ / key);
    ASSIGN_OR_RETURN(v1::ExportResponse response, Ask(request));
    if (!response.error().empty()) return absl::InvalidArgumentError(response.error());
    ASSIGN_OR_RETURN(entry, cache.Add(key, request.output(), std::move(response), started));
  }
  ASSIGN_OR_RETURN(Path path, cache.blobs().PathOf(entry->blob()));
  const auto& sources = entry->response().sources();
  return Result{.blob = entry->blob(), .path = std::move(path), .sources = {sources.begin(), sources.end()}};
}

absl::Status Exporter::StartPython(const std::string& python) {
  // The loader splits LD_PRELOAD at spaces and colons, which an installation's path may have.
  ASSIGN_OR_RETURN(open_log_, OpenFile(InstalledFile("lib/mlctl/libmlctl_open_log.so"), O_RDONLY));
  const std::string preload = absl::StrCat(Variable("LD_PRELOAD"), " /proc/", getpid(), "/fd/", open_log_.get());
  ASSIGN_OR_RETURN(auto ends, SocketPair());
  ASSIGN_OR_RETURN(const Fd nothing, OpenFile("/dev/null", O_RDONLY));
  // Standard output is for job ids, so what the user's code prints goes with the errors.
  ASSIGN_OR_RETURN(Process process,
                   Process::Start({.arguments = {python, Script()},
                                   .environment = {{"LD_PRELOAD", preload}, {"MLCTL_OPEN_LOG", scratch_ / "opens"}},
                                   .descriptors = {{STDIN_FILENO, nothing.get()},
                                                   {STDOUT_FILENO, STDERR_FILENO},
                                                   {kRequestFd, ends.second.get()}}}));
  python_.emplace(std::move(process));
  socket_ = std::move(ends.first);
  return absl::OkStatus();
}

absl::StatusOr<v1::ExportResponse> Exporter::Ask(const v1::ExportRequest& request) {
  std::string line;
  google::protobuf::json::PrintOptions options;
  options.preserve_proto_field_names = true;
  RETURN_IF_ERROR(google::protobuf::json::MessageToJsonString(request, &line, options));
  line += '\n';
  bool open = send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL) == std::ssize(line);
  line.clear();
  for (std::array<char, 1 << 16> piece; open && !line.ends_with('\n');) {
    const ssize_t size = TEMP_FAILURE_RETRY(read(socket_.get(), piece.data(), piece.size()));
    open = size > 0;
    if (open) line.append(piece.data(), size);
  }
  if (!open) {
    return absl::InternalError(absl::StrCat("Python ", python_->Wait(kAwaitExit) ? python_->DescribeExit() : "hung up",
                                            " before it answered"));
  }
  v1::ExportResponse response;
  RETURN_IF_ERROR(google::protobuf::json::JsonStringToMessage(line, &response));
  return response;
}

}  // namespace mlctl
