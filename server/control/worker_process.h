#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/file.h"
#include "server/control/flights.h"
#include "server/control/worker.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::control {

// Starts shunter-worker, which is found beside this program, with `name` as its argument. `rings`
// may be negative.
absl::StatusOr<pid_t> ExecuteWorker(std::string name, int socket, int rings);

// A child that has a device.
class WorkerProcess {
 public:
  struct Ending {
    // "was killed by signal 11 (Segmentation fault)".
    std::string text;
    // By a signal that no fault raises.
    bool from_outside = false;
  };

  // `board` is the LoadBoard's memory, and `tally` the Tally's or negative. The child loads its
  // driver, and then waits for Open.
  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Spawn(const internal::Start& start,
                                                              int board, int tally);

  WorkerProcess(pid_t pid, std::shared_ptr<Worker> worker, UniqueFd record, Flights flights)
      : pid_(pid),
        worker_(std::move(worker)),
        record_(std::move(record)),
        flights_(std::move(flights)) {}
  // Kills it if it is still running.
  ~WorkerProcess();

  pid_t pid() const { return pid_; }
  const std::shared_ptr<Worker>& worker() const { return worker_; }
  const Flights& flights() const { return flights_; }

  // Lets it open its device. It must come once, before any other request.
  absl::Status Open(const internal::KeepFlightRecord& probation = {});
  // Waits for it to say that its device is open, or why it cannot be.
  absl::StatusOr<internal::Hello> AwaitHello();

  // Blocks until it has ended.
  Ending AwaitExit();

  // These two are thread-safe. The first asks it to exit.
  void HangUp();
  void Kill();

 private:
  // Not reaped until the destructor, so the number stays this process's.
  const pid_t pid_;
  const std::shared_ptr<Worker> worker_;
  // The FlightRecord's memory, until Open.
  UniqueFd record_;
  const Flights flights_;
};

}  // namespace shunter::control
