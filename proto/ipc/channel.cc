#include "proto/ipc/channel.h"

#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/futex.h"

namespace shunter::ipc {
namespace {

void CopyIn(Ring& ring, uint64_t position, const void* bytes, size_t size) {
  if (size == 0) return;
  const size_t start = position % kRingBytes;
  const size_t first = std::min(size, kRingBytes - start);
  std::memcpy(&ring.data[start], bytes, first);
  std::memcpy(ring.data.data(), static_cast<const std::byte*>(bytes) + first, size - first);
}

void CopyOut(const Ring& ring, uint64_t position, void* bytes, size_t size) {
  const size_t start = position % kRingBytes;
  const size_t first = std::min(size, kRingBytes - start);
  std::memcpy(bytes, &ring.data[start], first);
  std::memcpy(static_cast<std::byte*>(bytes) + first, ring.data.data(), size - first);
}

void RingDoorbell(Ring& ring, const UniqueFd& eventfd = {}) {
  if (ring.doorbell.exchange(kRung) != kAsleep) return;
  if (eventfd.valid()) {
    eventfd_write(eventfd.get(), 1);
  } else {
    FutexWake(ring.doorbell);
  }
}

}  // namespace

absl::StatusOr<UniqueFd> Channel::CreateMemory() {
  ASSIGN_OR_RETURN(UniqueFd memory, CreateSharedMemory("shunter-rings", sizeof(Rings)));
  RETURN_IF_ERROR(WriteAll(memory.get(), std::as_bytes(std::span(&kAbiVersion, 1))));
  return memory;
}

absl::StatusOr<Channel> Channel::Open(int memory, Side side, UniqueFd eventfd) {
  ASSIGN_OR_RETURN(const uint64_t size, FileSize(memory));
  ASSIGN_OR_RETURN(Mapping mapping, Mapping::Shared(memory, size, Mapping::Access::kReadWrite));
  if (size != sizeof(Rings) ||
      reinterpret_cast<Rings*>(mapping.bytes().data())->version != kAbiVersion) {
    return absl::FailedPreconditionError(
        "the ring has another layout: shunterd and shunter-worker must come from one build");
  }
  return Channel(std::move(mapping), side, std::move(eventfd));
}

Channel::Channel(Mapping mapping, Side side, UniqueFd eventfd)
    : mapping_(std::move(mapping)),
      eventfd_(std::move(eventfd)),
      in_(&rings().from_worker),
      out_(&rings().to_worker) {
  if (side == Side::kWorker) std::swap(in_, out_);
}

bool Channel::Send(std::string_view record) {
  if (Flush() && TryWrite(record)) return true;
  kept_.emplace_back(record);
  return false;
}

bool Channel::Flush() {
  while (!kept_.empty() && TryWrite(kept_.front())) kept_.pop_front();
  return kept_.empty();
}

bool Channel::TryWrite(std::string_view record) {
  const auto size = static_cast<uint32_t>(record.size());
  const uint64_t end = written_ + sizeof(size) + size;
  if (end - known_read_ > kRingBytes) known_read_ = out_->read.load();
  if (end - known_read_ > kRingBytes) return false;
  CopyIn(*out_, written_, &size, sizeof(size));
  CopyIn(*out_, written_ + sizeof(size), record.data(), size);
  written_ = end;
  out_->written.store(end);
  if (out_->doorbell.load() == kAsleep && out_->watchers.load() == 0) RingDoorbell(*out_, eventfd_);
  return true;
}

absl::StatusOr<bool> Channel::Receive(std::string& record) {
  const uint64_t available = in_->written.load() - read_;
  if (available == 0) return false;
  uint32_t size = 0;
  CopyOut(*in_, read_, &size, sizeof(size));
  if (available > kRingBytes || size > kMaxRecordBytes || sizeof(size) + size > available) {
    return absl::DataLossError(absl::StrCat("the ring is corrupt: a record of ", size,
                                            " bytes among ", available, " written"));
  }
  record.resize(size);
  CopyOut(*in_, read_ + sizeof(size), record.data(), size);
  read_ += sizeof(size) + size;
  in_->read.store(read_);
  return true;
}

void Channel::Sleep(Time spin_until, Time deadline) {
  spin_until = std::min(spin_until, deadline);
  while (in_->doorbell.load() == kAwake && !has_record() && Clock::now() < spin_until) {
    sched_yield();
  }
  uint32_t awake = kAwake;
  if (spin_until < deadline && !has_record() &&
      in_->doorbell.compare_exchange_strong(awake, kAsleep) && !has_record()) {
    FutexWait(in_->doorbell, kAsleep, deadline);
  }
  in_->doorbell.exchange(kAwake);
}

void Channel::Wake() { RingDoorbell(*in_); }

void Channel::Close(const absl::Status& cause, uint64_t culprit) {
  Closure& closure = rings().closure;
  closure.size = cause.message().copy(closure.message.data(), closure.message.size());
  closure.culprit = culprit;
  closure.code = cause.raw_code();
  RingDoorbell(*out_);
}

absl::Status Channel::closure() const {
  const Closure& closure = rings().closure;
  const uint32_t code = closure.code;
  if (code == 0) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(code),
          {closure.message.data(), std::min<size_t>(closure.size, closure.message.size())}};
}

void Channel::StopWatching() {
  in_->watchers.fetch_sub(1);
  if (has_record()) Wake();
}

}  // namespace shunter::ipc
