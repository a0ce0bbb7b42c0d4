#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "backends/hal/device.h"
#include "server/worker/program_cache.h"

namespace shunter::worker {

// The hal::Flows of the tests that calls come to most. A flow takes milliseconds to make, and fits
// only one set of addresses, so the host makes a test itself until it has seen that it recurs, and
// then for as long as the flow is on its way. For the scheduler thread only.
class Flows {
 public:
  static constexpr size_t kMaxReaches = 128;
  // For each.
  static constexpr size_t kMaxFlows = 4;
  static constexpr uint32_t kVisitsBeforePlanning = 8;
  static constexpr uint32_t kVisitsBeforeRecording = 2;

  struct Flow {
    // Stands for every address that it uses.
    std::vector<uint64_t> addresses;
    uint32_t visits = 0;
    // Null until it is ready, and for good if the device refuses it.
    std::shared_ptr<hal::Executable> executable;
  };

  // A stage's Script::Stage::reach, at one set of values.
  struct Reach {
    uint32_t visits = 0;
    // From that many visits on, one for each stage. Null for one that no call had come to by then,
    // which is left to the host, so that a branch which is never taken costs nothing.
    std::vector<std::shared_ptr<Program>> programs;
    // There was no room for the scratch of all of them.
    bool refused = false;
    // The most recently used first.
    std::list<std::shared_ptr<Flow>> flows;
  };

  Flows(hal::Device& device, Background& background) : device_(device), background_(background) {}

  bool possible() const { return device_.info().capabilities.runs_flows; }

  // These count a visit.
  std::shared_ptr<Reach> Visit(uint64_t module, const module::Script::Stage& stage, Shape values);
  static std::shared_ptr<Flow> Visit(Reach& reach, std::vector<uint64_t> addresses);

  // `used` is all the memory that `description` points to.
  void Record(const Reach& reach, const std::shared_ptr<Flow>& flow, hal::Flow description,
              std::vector<std::shared_ptr<const void>> used);

  void Unload(uint64_t module);
  void Clear();

 private:
  using Key = std::tuple<uint64_t, const module::Script::Stage*, Shape>;
  using Recent = std::list<std::pair<Key, std::shared_ptr<Reach>>>;

  hal::Device& device_;
  Background& background_;
  // The most recent first.
  Recent recent_;
  absl::flat_hash_map<Key, Recent::iterator> places_;
};

}  // namespace shunter::worker
