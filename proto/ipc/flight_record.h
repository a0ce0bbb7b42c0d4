// What a worker has started and not finished, in memory that it writes and the front reads. The
// front's watchdog reads it while the worker runs, and needs no answer from a thread that may be
// stuck. After a death it shows who is to blame, and which buffers may be half written.
//
// A kernel can write anywhere in its worker, so the front trusts no count here.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace shunter::ipc {

struct FlightRecord {
  // A submission, from its first issue to its end.
  struct Flight {
    enum State : uint32_t {
      // The place is free.
      kNone = 0,
      // It is between two steps, and none of its module's code runs.
      kPaused = 1,
      // It is between two steps, and may be in a plug-in.
      kOnHost = 2,
      kOnDevice = 3,
      // As kOnDevice, in a batch that another heads.
      kInBatch = 4,
      // The scheduler's thread is handing it to the device, or running it.
      kIssuing = 5,
    };

    std::atomic<uint32_t> state;
    // Since when its present piece has had nothing to wait for, in nanoseconds of the monotonic
    // clock. Otherwise 0.
    std::atomic<int64_t> since;
    // The module's key, or 0.
    std::atomic<uint64_t> module;
    // The id of the front's request, or the worker's own.
    std::atomic<uint64_t> id;
    // If it came by a client's ring: the client, and its id for the step.
    std::atomic<uint64_t> client;
    std::atomic<uint64_t> step;
  };

  // No place at or beyond these has been used.
  std::atomic<uint32_t> flights_used;
  std::atomic<uint32_t> written_used;
  // How many flights and buffers have found no place.
  std::atomic<uint32_t> left_out;
  std::array<Flight, 1 << 16> flights;
  // The handles of the buffers that the flights can write. A free place has 0.
  std::array<std::atomic<uint64_t>, 1 << 18> written;
};

}  // namespace shunter::ipc
