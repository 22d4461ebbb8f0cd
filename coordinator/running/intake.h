// Checks what a client asks to run, new, forked or resumed, and hands it to the queue.
#pragma once

#include "coordinator/running/job_queue.h"
#include "mlctl/v1/job_service.pb.h"

namespace mlctl {

absl::StatusOr<JobRecord> SubmitJob(const v1::SubmitJobRequest& request, const StateFolder& state, JobQueue& queue);

absl::StatusOr<v1::Job> ResumeJob(const v1::ResumeJobRequest& request, const StateFolder& state, JobQueue& queue);

// A job's checkpoint, by a name as `FetchResultRequest` has it. For the latest, a running job is asked to
// save first, and is waited for a while.
absl::StatusOr<Checkpoint> OpenCheckpoint(const std::string& id, const std::string& name, const StateFolder& state,
                                          JobQueue& queue);

}  // namespace mlctl
