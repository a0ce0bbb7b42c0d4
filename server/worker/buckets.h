#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "server/worker/work.h"

namespace shunter::worker {

// An entry point made ready for batches of up to some number of rows, with memory to gather them
// in. The addresses never change, so every such batch replays the same graph.
struct Bucket {
  uint32_t rows = 0;
  // Within a slot: the inputs, then the outputs.
  std::vector<hal::Span> tensors;
  uint64_t slot_bytes = 0;
  // One for each batch that can be on the device at once.
  std::vector<bool> slots_taken;

  // It is ready once it has both.
  std::shared_ptr<Program> program;
  std::shared_ptr<hal::Memory> memory;
  ProgramCache::Interest interest;
  // Once it has failed for what may be a passing lack of memory: the requests left until another
  // try.
  uint32_t retry_in = 0;
  uint64_t last_use = 0;
};

// The buckets most recently used. They are made in the background, and calls run alone or in
// smaller batches meanwhile. For the scheduler thread only.
class Buckets {
 public:
  static constexpr size_t kMaxBuckets = 256;
  static constexpr uint64_t kMaxBytes = uint64_t{1} << 30;

  Buckets(hal::Device& device, Background& background, ProgramCache& programs)
      : device_(device), background_(background), programs_(programs) {}

  // Starts on every size at an entry point's first call, if its rows are all that can vary.
  void Anticipate(const Work& work);

  // How many of `rows` a batch that `leader` heads can have now. Starts on a bucket for them all.
  uint32_t Admit(const Work& leader, uint32_t rows);
  // The smallest that is ready and holds `rows`, or null.
  std::shared_ptr<Bucket> Find(const Work& leader, uint32_t rows);

  void Unload(uint64_t module);
  // They come back as batches ask for them.
  void Clear() { buckets_.clear(); }

 private:
  // The module's serial, the membership's key and the rows.
  using Key = std::tuple<uint64_t, std::string, uint32_t>;

  static Key KeyOf(const Work& work, uint32_t rows);
  void Make(const Work& work, uint32_t rows);
  absl::Status Start(const Work& work, const std::shared_ptr<Bucket>& bucket);
  void MakeRoom(uint64_t bytes);

  hal::Device& device_;
  Background& background_;
  ProgramCache& programs_;
  std::map<Key, std::shared_ptr<Bucket>> buckets_;
  std::set<std::pair<uint64_t, const module::EntryPoint*>> anticipated_;
  uint64_t uses_ = 0;
};

}  // namespace shunter::worker
