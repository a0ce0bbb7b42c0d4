#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backends/hal/device.h"
#include "backends/vulkan/commands.h"

namespace shunter::vulkan {

// One lane's command buffers. Each holds its buffers' places, so it is found by them too. Belongs
// to the scheduler thread, and outlives what it returns.
class CommandCache {
 public:
  using Recorded = std::shared_ptr<const Commands>;

  // Unless `keeps`, everything is recorded afresh.
  CommandCache(Context& context, Owned<VkCommandPool> pool, VkBuffer patterns, bool keeps)
      : context_(context), pool_(std::move(pool)), patterns_(patterns), keeps_(keeps) {}

  // Command buffers that run the operations in order. Each Run has one to itself, so that it is
  // reused whatever is copied around it. `scratch` may be null if none of them needs any.
  absl::StatusOr<std::vector<Recorded>> Find(std::span<const hal::Operation> operations,
                                             const Memory* scratch);

 private:
  // Made of serial numbers, so the entry of something destroyed is never found again.
  using Key = std::vector<uint64_t>;

  struct Entry {
    Key key;
    Recorded commands;
    uint64_t steps = 0;
    // Of the program that it runs, if any.
    std::optional<std::weak_ptr<const int>> life;
  };

  absl::StatusOr<Recorded> FindOne(std::span<const hal::Operation> operations,
                                   const Memory* scratch);
  absl::StatusOr<Recorded> Record(std::span<const hal::Operation> operations,
                                  const Memory* scratch);
  void DropDead();

  Context& context_;
  Owned<VkCommandPool> pool_;
  VkBuffer patterns_;
  bool keeps_;
  // The most recently used first.
  std::list<Entry> recent_;
  std::map<Key, std::list<Entry>::iterator> entries_;
  uint64_t steps_ = 0;
};

}  // namespace shunter::vulkan
