#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "backends/hal/device.h"
#include "server/module/host_commands.h"
#include "server/module/planner.h"
#include "server/worker/background.h"
#include "server/worker/eventual.h"
#include "server/worker/loaded_module.h"

namespace shunter::worker {

// An entry point, or one stage of it, made ready at one shape.
struct Program {
  struct Piece {
    std::unique_ptr<hal::Executable> executable;
    std::string label;
    std::vector<hal::View> watched;
  };

  std::shared_ptr<LoadedModule> module;
  // Null for a stage that has nothing for the device.
  std::unique_ptr<hal::Executable> executable;
  module::HostStep step;
  uint64_t scratch_size = 0;
  // In a debug mode, in place of `executable`. Their last binding is the scratch.
  std::vector<Piece> pieces;
};

// The programs most recently used. Whatever is dropped from here lives on while a submission holds
// it. For the scheduler thread only.
class ProgramCache {
 public:
  // And as many stages again, which are kept apart since a loop can make one in every pass.
  static constexpr size_t kMaxPrograms = 512;

  // A program that has yet to be started on is made only if somebody still holds one of these.
  using Interest = std::shared_ptr<void>;

  ProgramCache(hal::Device& device, Background& background)
      : device_(device), background_(background) {}

  // Starts preparing it if need be.
  std::shared_ptr<Eventual<Program>> FindProgram(
      const std::shared_ptr<LoadedModule>& module, const module::EntryPoint& entry_point,
      const module::CallLayout& layout, Interest& interest,
      Background::Kind kind = Background::Kind::kPrograms);
  // Likewise. The script is one of the module's.
  std::shared_ptr<Eventual<Program>> FindStage(const std::shared_ptr<LoadedModule>& module,
                                               const module::EntryPoint& entry_point,
                                               const module::CallLayout& layout,
                                               const module::StageAt& at, v1::DebugMode debug,
                                               Interest& interest);
  // Null unless it is ready.
  std::shared_ptr<Program> PeekStage(const LoadedModule& module,
                                     const module::EntryPoint& entry_point,
                                     const module::CallLayout& layout,
                                     const module::StageAt& at) const;
  void Forget(uint64_t serial);
  // All but those that are still being made.
  void DropReady();
  uint64_t evictions() const { return evictions_; }
  uint64_t made() const { return made_; }

 private:
  // The module's serial, the entry point, the stage if it is one, and the values that its plan
  // depends on.
  using Key = std::tuple<uint64_t, const module::EntryPoint*, const module::Script::Stage*, Shape>;
  using Prepare = std::function<absl::Status(Program&)>;
  struct Cached {
    Key key;
    std::shared_ptr<Eventual<Program>> program;
    std::weak_ptr<void> interest;
  };
  using Recent = std::list<Cached>;

  static Key KeyOfStage(uint64_t module, const module::EntryPoint& entry_point,
                        const module::CallLayout& layout, const module::StageAt& at,
                        v1::DebugMode debug);
  // Null unless it is ready or on its way.
  std::shared_ptr<Eventual<Program>> Find(const Key& key, Interest& interest);
  std::shared_ptr<Eventual<Program>> Make(const Key& key,
                                          const std::shared_ptr<LoadedModule>& module,
                                          Interest& interest, Background::Kind kind,
                                          Prepare prepare);
  Recent& RecentFor(const Key& key) { return std::get<2>(key) == nullptr ? recent_ : stages_; }
  Recent::iterator Drop(Recent::iterator place);

  hal::Device& device_;
  Background& background_;
  // The most recent first.
  Recent recent_;
  Recent stages_;
  absl::flat_hash_map<Key, Recent::iterator> programs_;
  uint64_t evictions_ = 0;
  uint64_t made_ = 0;
};

}  // namespace shunter::worker
