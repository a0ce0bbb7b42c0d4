// A worker's end of its connection to the front, and the scheduler thread's loop.
#pragma once

#include "absl/status/status.h"
#include "backends/hal/device.h"
#include "proto/ipc/channel.h"

namespace shunter::worker {

// Serves the front's requests on the calling thread. It ends the process if the device is lost or
// the ring is corrupt: work may be stuck on the device then, so nothing waits for it, and the
// operating system takes everything back. The device must wake `channel`.
[[noreturn]] void Serve(hal::Device& device, ipc::Channel& channel, int socket);

}  // namespace shunter::worker
