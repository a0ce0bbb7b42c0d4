#pragma once

namespace shunter::worker {

// Answers the front's questions about GPUs, as proto/ipc/gpu_reading.h has them, until it hangs up.
// Returns the process's exit status.
int ServeGauges(int socket);

}  // namespace shunter::worker
