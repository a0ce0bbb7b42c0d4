#include "backends/cuda/graph_cache.h"

#include <algorithm>

#include "backends/cuda/log.h"

namespace shunter::cuda {

GraphCache::~GraphCache() {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return !recording_; });
}

absl::Status GraphCache::Launch(const Frame& frame, CUstream stream) {
  Collect();
  auto found = std::ranges::find(recordings_, frame, &Recording::frame);
  if (found != recordings_.end()) {
    ++recorder_.counts.cached;
  } else {
    found = std::ranges::find_if(recordings_, &Recording::patchable);
    if (found == recordings_.end() || !TryPatch(**found, frame)) {
      ++recorder_.counts.stepwise;
      StartRecording(frame);
      return program_.LaunchAll(frame, {stream});
    }
    ++recorder_.counts.patched;
    if (recordings_.size() < capacity_) StartRecording(frame);
  }
  std::rotate(found, found + 1, recordings_.end());
  return recordings_.back()->Launch(stream);
}

bool GraphCache::TryPatch(Recording& recording, const Frame& frame) {
  const CapturePermit permit(CaptureMutex(), std::try_to_lock);
  if (!permit) return false;
  const absl::Status status = recording.Patch(frame, streams_.patch.get(), permit);
  if (!status.ok()) LogDetail("cannot patch a graph: " + status.ToString());
  return status.ok();
}

void GraphCache::Collect() {
  if (!awaiting_ || recording_) return;
  awaiting_ = false;
  backoff_ = handover_ != nullptr ? 0 : 2 * backoff_ + 1;
  misses_to_skip_ = backoff_;
  // At the front, so that a spare copy of a patched graph is the next to be patched.
  if (handover_ != nullptr) recordings_.insert(recordings_.begin(), std::move(handover_));
}

void GraphCache::StartRecording(const Frame& frame) {
  if (awaiting_) return;
  if (misses_to_skip_ > 0) {
    --misses_to_skip_;
    return;
  }
  if (recordings_.size() >= capacity_) {
    handover_ = std::move(recordings_.front());
    recordings_.erase(recordings_.begin());
  }
  awaiting_ = true;
  recording_ = true;
  recorder_.thread.Post([this, frame] { Record(frame); });
}

void GraphCache::Record(const Frame& frame) {
  context_.Bind();
  handover_.reset();
  auto recording = Recording::Record(program_, frame, streams_.record.get());
  if (recording.ok()) {
    handover_ = *std::move(recording);
  } else {
    LogWarning("running without a graph, which is slower: " + recording.status().ToString());
  }
  const std::lock_guard lock(mutex_);
  recording_ = false;
  finished_.notify_all();
}

}  // namespace shunter::cuda
