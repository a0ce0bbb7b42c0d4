#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/context.h"
#include "backends/cuda/recording.h"
#include "backends/hal/device.h"
#include "base/task_runner.h"

namespace shunter::cuda {

// Written by the thread that launches runs.
using ReplayCounts = hal::Device::ReplayCounts;

// What a device's graph caches share.
struct Recorder {
  // A graph's kernels keep to the multiprocessors of the stream that captured them.
  struct Streams {
    Stream record;
    Stream patch;
  };

  Streams ordinary;
  Streams urgent;
  ReplayCounts counts;
  TaskRunner thread;
};

// One program's graphs for one slot of scratch. A frame with no graph patches the least recently
// used one, or else runs step by step; meanwhile another graph is recorded in the background.
//
// A graph depends on nothing but its frame, so it is right for whatever memory is there now.
class GraphCache {
 public:
  GraphCache(const Context& context, const Program& program, Recorder& recorder,
             const Recorder::Streams& streams, size_t capacity)
      : context_(context),
        program_(program),
        recorder_(recorder),
        streams_(streams),
        capacity_(capacity) {}
  // Waits for a recording in progress.
  ~GraphCache();

  // Calls must not overlap.
  absl::Status Launch(const Frame& frame, CUstream stream);

 private:
  bool TryPatch(Recording& recording, const Frame& frame);
  void Collect();
  void StartRecording(const Frame& frame);
  void Record(const Frame& frame);

  const Context& context_;
  const Program& program_;
  Recorder& recorder_;
  const Recorder::Streams& streams_;
  size_t capacity_;

  // The most recently used is last.
  std::vector<std::unique_ptr<Recording>> recordings_;
  bool awaiting_ = false;
  // Failures double the number of misses that pass before the next attempt.
  uint64_t backoff_ = 0;
  uint64_t misses_to_skip_ = 0;

  std::mutex mutex_;
  std::condition_variable finished_;
  // While set, the recorder's thread owns handover_: it drops the graph there and leaves a new one.
  std::atomic<bool> recording_ = false;
  std::unique_ptr<Recording> handover_;
};

}  // namespace shunter::cuda
