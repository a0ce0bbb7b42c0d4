// The front's limits. docs/limits.md, state.md, faults.md and debugging.md list them for users.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace shunter::control {

// Any gRPC message, so also the inputs of an Invoke.
inline constexpr uint64_t kMaxMessageBytes = uint64_t{1} << 30;
// Leaves room in the message for names and shapes.
inline constexpr uint64_t kMaxInvokeOutputBytes = kMaxMessageBytes - (1 << 20);
// Per device: payloads on their way to or from it.
inline constexpr uint64_t kMaxStagingBytes = uint64_t{8} << 30;
// Per device: staging kept for reuse.
inline constexpr uint64_t kMaxIdleStagingBytes = uint64_t{256} << 20;
// Copies between devices that go through host memory. More wait their turn.
inline constexpr size_t kMaxStagedCopies = 16;

inline constexpr size_t kMaxSessions = 16384;
// Per session.
inline constexpr size_t kMaxHandles = 65536;
inline constexpr size_t kMaxUnfinishedSubmissions = 65536;
inline constexpr size_t kMaxGrants = 4096;
// Released queues whose work a chain of waits still names.
inline constexpr size_t kMaxRememberedQueues = 1024;
// Per submission.
inline constexpr int kMaxTimelinePoints = 256;
inline constexpr size_t kMaxSubmissionBytes = 128 << 10;
inline constexpr int32_t kMaxPriority = 100;

inline constexpr size_t kMaxSequences = 4096;
inline constexpr size_t kMaxSequenceIdBytes = 256;
// Per sequence.
inline constexpr size_t kMaxWaitingCalls = 1024;
inline constexpr std::chrono::minutes kUsualSequenceIdle(5);

// Per device: calls that wait for its next worker, and for how long.
inline constexpr size_t kMaxCallsAwaitingWorker = 16384;
inline constexpr std::chrono::seconds kLongestWaitForWorker(30);
// How often a call that its worker's death has failed is made again.
inline constexpr int kMaxRetries = 3;
// Per suspect buffer: separate ranges that count as overwritten.
inline constexpr size_t kMaxOverwrittenRanges = 1024;

// What one worker says of its submissions.
inline constexpr uint64_t kMaxActivityBytes = uint64_t{256} << 20;
inline constexpr size_t kMaxChainSteps = 64;
inline constexpr uint32_t kMaxTraceMilliseconds = 600'000;
// Per device: submissions and slices.
inline constexpr uint32_t kMaxTraceRecords = 1 << 18;
inline constexpr size_t kMaxTraceBytes = size_t{256} << 20;

inline constexpr size_t kMaxModules = 4096;
inline constexpr size_t kMaxModuleNames = 4096;
inline constexpr size_t kMaxModuleNameLength = 128;

}  // namespace shunter::control
