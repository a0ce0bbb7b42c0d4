#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/file.h"
#include "server/control/worker.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::control {

// A child running shunter-worker, which is found beside this program.
class WorkerProcess {
 public:
  // `board` is the LoadBoard's memory.
  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Spawn(const internal::Start& start,
                                                              int board);

  WorkerProcess(pid_t pid, std::shared_ptr<Worker> worker)
      : pid_(pid), worker_(std::move(worker)) {}
  // Kills it if it is still running.
  ~WorkerProcess();

  pid_t pid() const { return pid_; }
  const std::shared_ptr<Worker>& worker() const { return worker_; }

  // Waits for it to say that its device is open, or why it cannot be.
  absl::StatusOr<internal::Hello> AwaitHello();

  // Blocks until it has ended, and says how: "was killed by signal 11 (Segmentation fault)".
  std::string AwaitExit();

  // These two are thread-safe. The first asks it to exit.
  void HangUp();
  void Kill();

 private:
  // Not reaped until the destructor, so the number stays this process's.
  const pid_t pid_;
  const std::shared_ptr<Worker> worker_;
};

}  // namespace shunter::control
