// Which modules are on the device, and which of them makes way when it is full.
//
//   loading ──► open ◄──► closed
//      ▲          │         │
//      └── away ◄─┴─────────┘
//
// A closed module takes no new calls, so that those it has come to an end.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/file.h"
#include "server/worker/background.h"
#include "server/worker/loaded_module.h"

namespace shunter::worker {

// A module that the front has placed here. Its calls keep it, even once it is unloaded.
class Resident {
 public:
  // Null unless it is open.
  const std::shared_ptr<LoadedModule>& open() const { return closed_ ? none_ : loaded_; }
  // Its first load has ended, well or not.
  bool settled() const { return !settle_; }
  // Of that load.
  const absl::Status& failure() const { return failure_; }

 private:
  friend class Residency;

  internal::Policy policy_;
  std::shared_ptr<const UniqueFd> file_;
  std::string label_;
  std::function<void(const absl::Status&)> settle_;
  absl::Status failure_;

  std::shared_ptr<LoadedModule> loaded_;
  const std::shared_ptr<LoadedModule> none_;
  bool loading_ = false;
  bool closed_ = false;
  bool unloaded_ = false;
  uint64_t last_use_ = 0;
  // Until then it is not closed for another module.
  Time stays_until_;
  // The calls that hold `loaded_`, and those that wait for it to open.
  absl::flat_hash_set<uint64_t> calls_;
  std::vector<uint64_t> waiting_;
};

// For the scheduler thread only.
class Residency {
 public:
  static constexpr Duration kLongestStay = std::chrono::seconds(2);
  // If a closed module has not gone by then, another is closed too.
  static constexpr Duration kBeforeClosingAnother = std::chrono::seconds(1);
  // An evicted module that something has held for longer, such as a hung plug-in, is given up on.
  static constexpr Duration kLongestDeparture = std::chrono::seconds(30);

  enum class Progress {
    // On a timeline, or behind others in its queue.
    kWaiting,
    // Its turn has come, but it may need more memory before it has started.
    kPreparing,
    // It has started, and may need more memory to end.
    kStepping,
    // It will end with what it has.
    kRunning,
  };

  struct Hooks {
    std::function<Progress(uint64_t call)> progress;
    // Has a call that has not started let go of its module, until its turn comes.
    std::function<void(uint64_t call)> shelve;
    // A call's Await is over. It may have finished meanwhile.
    std::function<void(uint64_t call, const absl::Status&)> admit;
    // Drops all that is cached for a LoadedModule.
    std::function<void(uint64_t serial)> forget;
  };

  Residency(hal::Device& device, Background& background, hal::PluginLoader load_plugin, Hooks hooks)
      : device_(device),
        background_(background),
        load_plugin_(std::move(load_plugin)),
        hooks_(std::move(hooks)) {}

  // Calls `settle`, now or later.
  void Load(const internal::LoadModule& request, absl::StatusOr<UniqueFd> file,
            std::function<void(const absl::Status&)> settle);
  void Unload(uint64_t key);
  // Null if the key is unknown. A failed load stays until the next, or Unload.
  const std::shared_ptr<Resident>& Find(uint64_t key) const;

  // A call holds an open module from Join to Leave, or until it is shelved.
  void Join(Resident& resident, uint64_t call);
  void Leave(Resident& resident, uint64_t call);
  // For a module that is not open. Brings it back if it is away.
  void Await(const std::shared_ptr<Resident>& resident, uint64_t call);

  // Evicts the best of those that have no call whose turn has come. Returns its serial, or else 0.
  uint64_t EvictIdle();
  // Sees to it that a busy module becomes idle. Returns false if none can, and none is leaving.
  bool MakeWay(const Background::Plea& plea);
  // Takes back MakeWay.
  void Reopen();
  // Whether an evicted module still has memory.
  bool Leaving(uint64_t serial) const { return leaving_.contains(serial); }
  uint64_t BytesOf(uint64_t serial) const;

  // Rises when a module may have become idle, or has left.
  uint64_t changes() const { return changes_; }
  uint64_t evictions() const { return evictions_; }
  uint64_t reloads() const { return reloads_; }

 private:
  using Shared = std::shared_ptr<Resident>;

  void Bring(const Shared& resident);
  void Arrive(Resident& resident, std::shared_ptr<LoadedModule> loaded, Duration taken);
  void Conclude(Resident& resident, const absl::Status& status);
  // Those that are on the device, and have memory to give.
  std::vector<Shared> ListEvictable();
  // Whether the plea can wait for that module's calls to end.
  bool MayClose(const Resident& resident, const Background::Plea& plea) const;
  bool HasCallThatIs(Progress progress, const Resident& resident) const;
  void ShelveCalls(Resident& resident, bool preparing_too);
  void Uncache(LoadedModule& loaded) const;

  hal::Device& device_;
  Background& background_;
  const hal::PluginLoader load_plugin_;
  const Hooks hooks_;
  absl::flat_hash_map<uint64_t, Shared> by_key_;
  const Shared none_;
  // Those that are on the device, by serial.
  std::map<uint64_t, std::weak_ptr<Resident>> present_;
  // When each was evicted, by serial.
  std::map<uint64_t, Time> leaving_;
  std::vector<std::weak_ptr<Resident>> closed_;
  Time next_closing_;
  uint64_t last_serial_ = 0;
  uint64_t uses_ = 0;
  uint64_t changes_ = 0;
  uint64_t evictions_ = 0;
  uint64_t reloads_ = 0;
};

}  // namespace shunter::worker
