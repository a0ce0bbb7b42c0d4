#pragma once

#include <memory>

#include "server/worker/performer.h"
#include "server/worker/work.h"

namespace shunter::worker {

// All that a submission in steps does.
Task RunInSteps(Steps& steps, const Services& services, std::shared_ptr<const Work> work);

}  // namespace shunter::worker
