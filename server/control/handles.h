#pragma once

#include <array>
#include <cstdint>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"

namespace shunter::control {

enum class HandleKind : uint8_t { kBuffer = 1, kTimeline = 2, kQueue = 3 };

// Issues the handles of all sessions. A handle is a serial number and a kind; no number is used
// twice, so the number is its own generation. Sessions look handles up in their own tables, and
// come here only to learn why one is not there. Thread-safe.
class Handles {
 public:
  static HandleKind KindOf(uint64_t handle) { return static_cast<HandleKind>(handle & 3); }

  // Numbers start at random, so that another daemon's handles mean nothing here.
  Handles();

  uint64_t Issue(HandleKind kind);
  void Retire(uint64_t handle);

  // Why a session has no such handle: it is of another kind, another client's, released or unknown.
  absl::Status ExplainAbsence(uint64_t handle, HandleKind expected) const;

  size_t live(HandleKind kind) const;

 private:
  mutable std::mutex mutex_;
  const uint64_t base_;
  // By kind.
  std::array<uint64_t, 4> last_serial_ = {};
  std::array<absl::flat_hash_set<uint64_t>, 4> live_;
};

const char* NameOf(HandleKind kind);

// 128 random bits, in hexadecimal.
absl::StatusOr<std::string> NewSecret();

}  // namespace shunter::control
