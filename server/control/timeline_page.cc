#include "server/control/timeline_page.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/futex.h"

namespace shunter::control {

absl::StatusOr<std::shared_ptr<TimelinePage>> TimelinePage::Create() {
  auto page = std::make_shared<TimelinePage>();
  page->fd_ = UniqueFd(memfd_create("shunter-timelines", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int fd = page->fd_.get();
  if (fd < 0 || ftruncate(fd, sizeof(ipc::TimelinePage)) != 0) {
    return SystemError("cannot create a timeline page", errno);
  }
  ASSIGN_OR_RETURN(page->mapping_,
                   Mapping::Shared(fd, sizeof(ipc::TimelinePage), Mapping::Access::kReadWrite));
  // The mapping above stays writable.
  if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL) !=
      0) {
    return SystemError("cannot seal a timeline page", errno);
  }
  return page;
}

absl::Status TimelinePage::Mirror(SharedTimeline& timeline, uint32_t slot) {
  if (slot >= ipc::kTimelineSlots) {
    return absl::OutOfRangeError(
        absl::StrCat("there is no slot ", slot, "; a page has ", ipc::kTimelineSlots));
  }
  std::unique_lock lock(mutex_);
  const uint64_t use = ++uses_[slot];
  lock.unlock();
  timeline.Observe([weak = weak_from_this(), slot, use](const Timeline& state) {
    const std::shared_ptr<TimelinePage> page = weak.lock();
    return page && page->Publish(slot, use, state);
  });
  return absl::OkStatus();
}

bool TimelinePage::Publish(uint32_t slot, uint64_t use, const Timeline& timeline) {
  const std::lock_guard lock(mutex_);
  if (uses_[slot] != use) return false;
  auto& page = *reinterpret_cast<ipc::TimelinePage*>(mapping_.bytes().data());
  page.slots[slot].value = timeline.value();
  page.slots[slot].failed = timeline.failure().ok() ? 0 : 1;
  ++page.changes;
  ipc::FutexWake(page.changes, 1U << slot % 32);
  return true;
}

}  // namespace shunter::control
