// A status as it travels in a message.
#pragma once

#include "absl/status/status.h"
#include "base/status.h"
#include "shunter/v1/shunter.pb.h"

namespace shunter::ipc {

// The text is made printable, since protobuf refuses a whole message over one bad byte of UTF-8.
inline void ToMessage(const absl::Status& status, v1::Status& message) {
  message.set_code(static_cast<int32_t>(status.code()));
  message.set_message(Printable({status.message().data(), status.message().size()}));
}

inline absl::Status FromMessage(const v1::Status& message) {
  return {static_cast<absl::StatusCode>(message.code()), message.message()};
}

}  // namespace shunter::ipc
