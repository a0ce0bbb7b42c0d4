#include "server/control/handles.h"

#include <unistd.h>

#include <random>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::control {
namespace {

size_t IndexOf(HandleKind kind) { return static_cast<size_t>(kind); }

}  // namespace

const char* NameOf(HandleKind kind) {
  constexpr std::array kNames = {"handle", "buffer", "timeline", "queue"};
  return kNames.at(IndexOf(kind));
}

absl::StatusOr<std::string> NewSecret() {
  std::array<char, 16> secret = {};
  if (getentropy(secret.data(), secret.size()) != 0) return SystemError("no randomness", errno);
  return absl::BytesToHexString({secret.data(), secret.size()});
}

// Under 2^48, which keeps handles exact in JavaScript.
Handles::Handles() : base_(uint64_t{std::random_device()()} << 16) { last_serial_.fill(base_); }

uint64_t Handles::Issue(HandleKind kind) {
  const std::lock_guard lock(mutex_);
  const uint64_t handle = ++last_serial_[IndexOf(kind)] << 2 | IndexOf(kind);
  live_[IndexOf(kind)].insert(handle);
  return handle;
}

void Handles::Retire(uint64_t handle) {
  const std::lock_guard lock(mutex_);
  live_[IndexOf(KindOf(handle))].erase(handle);
}

absl::Status Handles::ExplainAbsence(uint64_t handle, HandleKind expected) const {
  const HandleKind kind = KindOf(handle);
  const uint64_t serial = handle >> 2;
  const std::string subject = absl::StrCat(NameOf(expected), " ", handle);
  const std::lock_guard lock(mutex_);
  if (serial <= base_ || serial > last_serial_[IndexOf(kind)]) {
    return absl::NotFoundError(subject + " was never issued by this daemon");
  }
  if (kind != expected) {
    return absl::InvalidArgumentError(
        absl::StrCat("handle ", handle, " is a ", NameOf(kind), ", not a ", NameOf(expected)));
  }
  if (live_[IndexOf(kind)].contains(handle)) {
    return absl::PermissionDeniedError(subject + " belongs to another client");
  }
  return absl::NotFoundError(subject + " was released");
}

size_t Handles::live(HandleKind kind) const {
  const std::lock_guard lock(mutex_);
  return live_[IndexOf(kind)].size();
}

}  // namespace shunter::control
