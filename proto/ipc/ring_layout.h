// The shared memory between two processes: a ring of messages each way.
//
// It is one sealed memfd holding a Rings. Each field has one writer, named below, but for the
// doorbell. A side keeps its own position in private memory and only publishes it here, and it
// copies a record out before looking at it, so the other side can spoil nothing but its own
// messages.
//
// A record is a little-endian 32-bit size and that many bytes, with no padding. Byte number p of
// the stream is at data[p % kRingBytes], so a record may wrap.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace shunter::ipc {

// Rises with any change to this file or to the messages.
inline constexpr uint32_t kRingVersion = 1;
inline constexpr uint64_t kRingBytes = 1 << 20;
inline constexpr uint32_t kMaxRecordBytes = 1 << 18;

// Where a worker finds its end of the socket, and the memfd.
inline constexpr int kWorkerSocketFd = 3;
inline constexpr int kWorkerRingsFd = 4;

// The values of Ring::doorbell.
enum Doorbell : uint32_t {
  // Set by the reader, which will look at the ring again before it sleeps.
  kAwake = 0,
  // Set by the reader, which then checks that the ring is empty and waits on the futex.
  kAsleep = 1,
  // Set by anyone, who makes a futex wake call if it was kAsleep.
  kRung = 2,
};

struct Ring {
  // Writer: the bytes ever written. Stored after them, and always at the end of a record.
  alignas(64) std::atomic<uint64_t> written;
  // Reader: the bytes ever read. The writer stays within kRingBytes of it.
  alignas(64) std::atomic<uint64_t> read;
  // A futex. After storing `written` the writer rings it if it is kAsleep and `watchers` is 0.
  alignas(64) std::atomic<uint32_t> doorbell;
  // Reader: how many of its other threads are spinning on the ring. One that stops looks once more.
  std::atomic<uint32_t> watchers;
  // Writer.
  alignas(64) std::array<std::byte, kRingBytes> data;
};

struct Rings {
  // Creator, before the other side starts.
  uint32_t version;
  Ring from_creator;
  Ring to_creator;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);
static_assert(sizeof(Rings) == 64 + 2 * (192 + kRingBytes));

}  // namespace shunter::ipc
