#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "server/control/session.h"
#include "shunter/local/v1/local.pb.h"

namespace shunter::control {

// Has a worker keep a session's timeline and a Vulkan semaphore in step, as the request's
// definition describes. `fd` is that of the semaphore to import, or is absent. If this returns OK,
// `tied` is called once, later: with the fd of a new semaphore, with none for an imported one, or
// with why there is no tie.
absl::Status TieSemaphore(const Session& session, const Supervisor& supervisor,
                          const local::v1::ShareSemaphore& request, const UniqueFd& fd,
                          std::function<void(absl::StatusOr<UniqueFd>)> tied);

}  // namespace shunter::control
