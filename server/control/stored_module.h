#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/file.h"
#include "server/control/spread.h"
#include "server/control/worker.h"
#include "server/module/module.h"

namespace shunter::control {

// A verified module, and the workers that have it. They let it go when this is destroyed, and a
// submission holds this until it finishes. Thread-safe.
class StoredModule : public std::enable_shared_from_this<StoredModule> {
 public:
  // `key` is one that no other StoredModule has had. `fd` is the module's file, read-only.
  StoredModule(uint64_t key, std::shared_ptr<const module::Module> file, UniqueFd fd);
  ~StoredModule();

  uint64_t key() const { return key_; }
  const module::Module& file() const { return *file_; }
  // Whether any entry point has a state.
  bool has_state() const { return has_state_; }

  // Has the destructor call `gone`, in place of any earlier one.
  void WhenGone(std::function<void()> gone);

  // For a module that nobody else has yet. `instances` names the devices that it is meant for, and
  // has the policy's count for each. If `confined`, a call that names no device goes to no other.
  void Configure(internal::Policy policy, std::map<std::string, uint32_t> instances, bool confined);
  bool confined() const { return confined_; }
  const std::map<std::string, uint32_t>& instances() const { return instances_; }
  // Whether the device is one of those, or there are none, or the module has spread to it.
  bool MeantFor(const std::string& device) const;

  Presence PresenceOn(const Worker& worker) const;

  // Sends it to the worker unless it is already there or on its way. Submissions that name it can
  // follow at once. If this returns OK, a `loaded` that is not null is called, perhaps before it
  // returns, with the outcome.
  absl::Status PlaceOn(const std::shared_ptr<Worker>& worker, Done loaded = nullptr);

  // All but its names.
  v1::Module Describe() const;

  // Whether its last Invoke was over within microseconds, so that the next is worth spinning for.
  std::atomic<bool> quick = false;

 private:
  struct Placement {
    std::shared_ptr<Worker> worker;
    bool loaded = false;
    std::vector<Done> waiting;
  };

  void Settle(const std::shared_ptr<Worker>& worker, const absl::Status& status);

  const uint64_t key_;
  const std::shared_ptr<const module::Module> file_;
  const UniqueFd fd_;
  const bool has_state_;
  internal::Policy policy_;
  std::map<std::string, uint32_t> instances_;
  bool confined_ = false;
  mutable std::mutex mutex_;
  std::function<void()> gone_;
  std::vector<Placement> placements_;
  // The devices on which a load has failed.
  std::map<std::string, std::weak_ptr<Worker>> refused_;
};

}  // namespace shunter::control
