#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "clients/cpp/connection.h"
#include "clients/cpp/encoding.h"
#include "clients/cpp/resolved.h"

namespace shunter::client::internal {

// The state that calls leave for each other, in buffers of the session's own. Thread-safe.
class States {
 public:
  // What one call needs. Its tensors refer to the Resolved.
  struct Bound {
    // Zero if it has none.
    uint64_t queue = 0;
    BoundTensors tensors;
    // They must outlast the call's submission.
    std::vector<std::shared_ptr<Resource>> resources;
  };

  // Those of a Sequence have a queue, which keeps its calls in order. Others serve one call.
  explicit States(bool has_queue) : has_queue_(has_queue) {}

  // Empty until a call has been bound. Fails once it has ended.
  absl::StatusOr<std::string> device();

  // Fails if it holds the state of another module.
  absl::Status CheckModule(const Resolved& resolved);

  // Makes, as zeros, the states that no earlier call has had.
  absl::StatusOr<Bound> Bind(const std::shared_ptr<Connection>& connection,
                             const Resolved& resolved, const std::string& device,
                             const Patience& patience);
  // A call that was bound has been refused. If there was no other, the next starts afresh.
  void Retract();

  // For a remote client's inputs and outputs: a buffer of at least `size` bytes on the device. One
  // that work may still use is dropped, not returned.
  absl::StatusOr<Buffer> TakeBuffer(const std::shared_ptr<Connection>& connection, uint64_t size,
                                    const Patience& patience);
  void ReturnBuffer(const Buffer& buffer);

  void End();

  // To be set if a call's worker dies, since nobody can then tell whether the call took effect.
  const std::shared_ptr<std::atomic<bool>>& broken() const { return broken_; }

 private:
  struct Kept {
    DataType type = DataType::kUnspecified;
    std::vector<int64_t> shape;
    std::shared_ptr<Resource> buffer;
    uint64_t offset = 0;
  };

  absl::Status CheckNotEnded() const;
  absl::Status CheckModuleLocked(const Resolved& resolved) const;
  absl::Status AddMissing(const std::shared_ptr<Connection>& connection, const Resolved& resolved,
                          const Patience& patience);
  void Drop();

  const bool has_queue_;
  const std::shared_ptr<std::atomic<bool>> broken_ = std::make_shared<std::atomic<bool>>();
  // Held while buffers are made, but not during a call.
  std::mutex mutex_;
  bool ended_ = false;
  // Those that have been bound and not retracted, and the id of their module.
  uint64_t calls_ = 0;
  std::string module_;
  std::string device_;
  std::shared_ptr<Resource> queue_;
  std::map<std::string, Kept> kept_;
  std::shared_ptr<Resource> idle_;
};

}  // namespace shunter::client::internal
