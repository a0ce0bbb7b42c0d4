#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "backends/cuda/driver.h"
#include "base/clock.h"

namespace shunter::cuda {

// Times work with events. The card gives only the distance between two of those, so each is
// measured from a base: an event that was recorded on an idle stream at a known time. Belongs to
// the scheduler thread.
class Timer {
 public:
  struct Base {
    Event event;
    Time time;
  };

  // The caller records `start` and `end` around the work.
  struct Lap {
    Event start;
    Event end;
    std::shared_ptr<Base> base;
    Time issued;
  };

  absl::StatusOr<Lap> Begin();

  // For work that has ended, and that started no sooner than `earliest`.
  std::optional<std::pair<Time, Time>> Read(Lap lap, Time earliest);

 private:
  absl::Status Calibrate();
  absl::StatusOr<Event> TakeEvent();

  Stream stream_;
  std::shared_ptr<Base> base_;
  std::vector<Event> spare_events_;
};

}  // namespace shunter::cuda
