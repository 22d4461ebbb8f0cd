// What the reporting commands print: text for people, and one line of JSON for programs.
#pragma once

#include <string>

#include "mlctl/v1/job_service.pb.h"

namespace mlctl {

enum class Format : uint8_t { kText, kJson };

// Each ends in a newline.
std::string Report(const v1::Job& job, Format format);
std::string Report(const v1::Event& event, Format format);
std::string Report(const v1::ListJobsResponse& list, Format format);
std::string Report(const v1::ListCheckpointsResponse& list, Format format);
std::string Report(const v1::ListWorkersResponse& list, Format format);

// Lines of metrics.jsonl, as "step 3  loss 0.52 …".
std::string DescribeMetrics(std::string_view lines);

// "step 120/2000  loss 0.43  41.2 steps/s  45s left", or why the job waits.
std::string DescribeProgress(const v1::Job& job);

}  // namespace mlctl
