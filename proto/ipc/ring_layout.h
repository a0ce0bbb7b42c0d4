// Shunter's shared-memory ABI. Numbers are little-endian, and a field's comment names its writer.
//
//   1. Rings         carry records each way between two processes.
//   2. Records       are what a client and a worker put in theirs.
//   3. TimelinePage  shows a client its timelines.
//
// A client gets these as sealed memfds from the local socket (shunter/local/v1/local.proto), where
// both sides check kAbiVersion. The front has a Rings with each worker too, whose records are the
// messages of shunter/internal/worker.proto.
//
// Nothing here is state. A side keeps its own position in private memory and only publishes it, and
// it copies a record out before looking at it. So whatever the other side writes, at any moment, it
// can spoil nothing but its own messages.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace shunter::ipc {

// Rises with any change that an older client could not follow. Such a client then uses gRPC.
inline constexpr uint32_t kAbiVersion = 1;

// ---- 1. Rings
//
// A ring is a stream of records, each a 32-bit size and that many bytes, with no padding. Byte
// number p of the stream is at data[p % kRingBytes], so a record may wrap. Atomic accesses are
// sequentially consistent.
//
// To write: check for room against `read`, copy the record in, store `written`. Then, if `doorbell`
// is kAsleep and `watchers` is 0, exchange it for kRung, and if it was still kAsleep wake the
// reader: by writing 1 to the ring's eventfd if the ring leads from a client to a worker, and
// otherwise by a futex wake on `doorbell`.
//
// A writer that finds no room keeps the record and tries again later; nobody wakes it.

inline constexpr uint64_t kRingBytes = 1 << 20;
inline constexpr uint32_t kMaxRecordBytes = 1 << 18;

// The values of Ring::doorbell.
enum Doorbell : uint32_t {
  // Set by the reader, which will look at the ring again before it sleeps.
  kAwake = 0,
  // Set by the reader, which then checks that the ring is empty and sleeps.
  kAsleep = 1,
  // Set by anyone, who wakes the reader if it was kAsleep.
  kRung = 2,
};

struct Ring {
  // Writer: the bytes ever written. Stored after them, and always at the end of a record.
  alignas(64) std::atomic<uint64_t> written;
  // Reader: the bytes ever read. The writer stays within kRingBytes of it.
  alignas(64) std::atomic<uint64_t> read;
  alignas(64) std::atomic<uint32_t> doorbell;
  // Reader: how many of its other threads are spinning on the ring. One that stops looks once more.
  std::atomic<uint32_t> watchers;
  // Writer.
  alignas(64) std::array<std::byte, kRingBytes> data;
};

// Why a worker serves a client's rings no longer: it has died, the session has ended, or the client
// has broken these rules. The front writes it once, and then wakes the reader of `from_worker`.
// Submissions with no completion in the ring by then have failed with this status. A worker that
// has died may never have told the front of them, so the client must fail their signals, with
// SettleTimeline.
struct Closure {
  // A gRPC status code, stored last. 0 while the rings are open.
  std::atomic<uint32_t> code;
  uint32_t size;
  std::array<char, 2032> message;
  // The id of the step that is thought to have killed the worker, or 0.
  uint64_t culprit;
};

struct Rings {
  // Front, before anyone else has the memory.
  uint32_t version;
  Ring to_worker;
  Ring from_worker;
  Closure closure;
};

// Where a worker finds its end of the front's socket, and the Rings that it shares with the front.
inline constexpr int kWorkerSocketFd = 3;
inline constexpr int kWorkerRingsFd = 4;

// ---- 2. Records
//
// A client writes a StepHeader, then `waits` and then `signals` StepPoints, then a payload that
// fills the rest of the record. Steps take effect in order, and a submission means what it does in
// shunter/v1/shunter.proto. Its queue must be on this worker's device, or 0 for a queue of its own.
//
// Each step but kCancel gets one completion. By then the submission's signals can be seen through
// every interface. The worker stops reading from a client that leaves its completions unread.
//
// An unknown kind, a record too short for its header, a payload that does not parse, a submission
// of over 192 KiB, or an id that is still in use closes the rings with INVALID_ARGUMENT.

// Of messages and groups within a payload.
inline constexpr int kMaxPayloadDepth = 16;

enum class StepKind : uint32_t {
  // No payload.
  kBarrier = 1,
  // The payload is a shunter.v1.Call, Copy or Fill in protobuf's binary form.
  kCall = 2,
  kCopy = 3,
  kFill = 4,
  // A submission that could not be written. It fails with INVALID_ARGUMENT, and the payload as the
  // message.
  kRefusal = 5,
  // Cancels the submission `id`, if it has not reached the device.
  kCancel = 6,
  // Completes once the daemon has taken in every earlier step. After that, what they use can be
  // released or unloaded through gRPC without overtaking them.
  kFence = 7,
  // Any other work. The payload is a shunter.v1.Submission, of which only the work is looked at.
  kOther = 8,
};

struct StepHeader {
  StepKind kind;
  uint16_t waits;
  uint16_t signals;
  // Chosen by the client.
  uint64_t id;
  uint64_t queue;
  // Zero means no limit.
  uint64_t timeout_microseconds;
};

struct StepPoint {
  uint64_t timeline;
  uint64_t value;
};

// What the worker writes. The status's message fills the rest of the record.
struct CompletionHeader {
  uint64_t id;
  // A gRPC status code.
  uint32_t code;
  uint32_t zero;
};

// ---- 3. TimelinePage
//
// The front writes it, and a client can only map it for reading. The client chooses which timeline
// each slot mirrors. To wait: load `changes`, look at the slot, and futex-wait on `changes` with
// the bit `slot % 32` set. After a change the front raises `changes` and wakes that bit.

inline constexpr uint32_t kTimelineSlots = 1 << 16;

struct TimelineSlot {
  std::atomic<uint64_t> value;
  // 1 once the timeline has failed, when `value` is final. WaitTimeline gives the cause.
  std::atomic<uint32_t> failed;
  uint32_t zero;
};

struct TimelinePage {
  std::atomic<uint32_t> changes;
  alignas(64) std::array<TimelineSlot, kTimelineSlots> slots;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);
static_assert(sizeof(Rings) == 64 + 2 * (192 + kRingBytes) + 2048);
static_assert(sizeof(StepHeader) == 32 && sizeof(StepPoint) == 16);
static_assert(sizeof(CompletionHeader) == 16);
static_assert(sizeof(TimelinePage) == 64 + 16 * kTimelineSlots);

}  // namespace shunter::ipc
