#pragma once

#include <sys/eventfd.h>

#include <memory>

#include "base/file.h"
#include "base/status.h"
#include "clients/cpp/transport.h"

namespace shunter::client::internal {

// What a Notice holds.
struct Event {
  static absl::StatusOr<std::shared_ptr<Event>> Create() {
    UniqueFd fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!fd.valid()) return SystemError("cannot create an eventfd", errno);
    return std::make_shared<Event>(std::move(fd));
  }

  // Makes it readable, if anybody still holds it.
  static Callback Setter(const std::shared_ptr<Event>& event) {
    return [weak = std::weak_ptr(event)] {
      if (const auto held = weak.lock()) eventfd_write(held->fd.get(), 1);
    };
  }

  UniqueFd fd;
};

}  // namespace shunter::client::internal
