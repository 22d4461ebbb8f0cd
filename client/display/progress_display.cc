#include "client/display/progress_display.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "client/display/reports.h"
#include "client/display/text.h"
#include "core/os/machine.h"
#include "core/spec/durations.h"
#include "core/spec/resolve.h"
#include "core/training/report.h"

namespace mlctl {
namespace {

constexpr absl::Duration kPlainLineEvery = absl::Seconds(5);
constexpr int kBarCells = 20;
constexpr std::string_view kClearLine = "\r\x1b[K";

bool IsTerminal(FILE* out) {
  const char* kind = std::getenv("TERM");
  return isatty(fileno(out)) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

}  // namespace

ProgressDisplay::ProgressDisplay(FILE* out, absl::Time since) : out_(out), since_(since), terminal_(IsTerminal(out)) {}

ProgressDisplay::~ProgressDisplay() {
  if (drawn_) std::ignore = std::fputc('\n', out_);
}

// Shorter than the terminal is wide, since a line that wraps cannot be redrawn.
std::string ProgressDisplay::Redraw(const v1::Job& job) const {
  winsize size{};
  const size_t width = ioctl(fileno(out_), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col - 1 : 79;
  const std::string line = DescribeProgress(job);
  if (job.state() != v1::JOB_STATE_RUNNING || line.size() + kBarCells + 2 > width) return line.substr(0, width);
  std::string bar;
  for (int64_t cell = 1; cell <= kBarCells; ++cell) {
    bar += cell * job.total_steps() <= job.progress().step() * kBarCells ? "█" : "░";
  }
  return absl::StrCat(bar, "  ", line);
}

void ProgressDisplay::Show(const v1::WatchJobResponse& update) {
  const v1::Job& job = update.job();
  std::string text(std::exchange(drawn_, false) ? kClearLine : "");
  for (const v1::Event& event : update.events()) {
    // How the job ended is for the caller to say.
    const bool ending = HasEnded(job.state()) && &event == &*update.events().rbegin();
    if (FromProto(event.time()) >= since_ && !ending) absl::StrAppend(&text, Printable(event.text()), "\n");
  }
  if (job.state() == v1::JOB_STATE_RUNNING && std::exchange(last_advice_, job.reason()) != job.reason() &&
      !job.reason().empty()) {
    absl::StrAppend(&text, "note: ", Printable(job.reason()), "\n");
  }
  if (const auto report = SpeculationReport::Of(job, job.progress());
      report && !report->advice.empty() && !std::exchange(advised_strategy_, true)) {
    absl::StrAppend(&text, "note: ", report->advice, "\n");
  }
  const bool informative =
      job.state() == v1::JOB_STATE_QUEUED || (job.steps_per_second() > 0 && job.progress().step() < job.total_steps());
  if (HasEnded(job.state())) {
    if (job.progress().step() > 0) absl::StrAppend(&text, DescribeProgress(job), "\n");
  } else if (terminal_) {
    text += Redraw(job);
    drawn_ = true;
  } else if (informative && Uptime() - last_line_at_ >= kPlainLineEvery && DescribeProgress(job) != last_line_) {
    last_line_at_ = Uptime();
    last_line_ = DescribeProgress(job);
    absl::StrAppend(&text, last_line_, "\n");
  }
  std::ignore = std::fputs(text.c_str(), out_);
  std::ignore = std::fflush(out_);
}

}  // namespace mlctl
