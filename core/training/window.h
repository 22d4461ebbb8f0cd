// How many steps of a job are evaluated at once.
#pragma once

#include "mlctl/v1/package.pb.h"
#include "mlctl/v1/spec.pb.h"

namespace mlctl {

// The most steps of one round.
int WindowOf(const v1::JobSpec& spec, const v1::Package& package);

// The steps that are worth a slot each before any step's batch is split.
int UsefulWindow(const v1::JobSpec& spec, const v1::Package& package);

}  // namespace mlctl
