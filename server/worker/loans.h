#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "backends/hal/device.h"
#include "base/file.h"
#include "server/worker/background.h"

namespace shunter::worker {

// Memory that a call has to itself between its stages. Blocks are lent again, the last returned
// first, so that like calls get like addresses and replay the same graphs. For the scheduler thread
// only.
class Loans {
 public:
  static constexpr uint64_t kMaxIdleBytes = uint64_t{256} << 20;
  static constexpr size_t kMaxIdleBlocks = 4096;

  struct Block {
    // Empty unless it is host memory.
    Mapping pages;
    std::unique_ptr<hal::Memory> memory;
    // No other block has had it.
    uint64_t serial = 0;
  };

  struct Need {
    uint64_t size = 0;
    bool on_host = false;
    auto operator<=>(const Need&) const = default;
  };

  // It has arbitrary contents, and goes back when it is let go, which must be before this is.
  using Loan = std::shared_ptr<const Block>;
  using Lent = std::shared_ptr<Eventual<const Block>>;

  Loans(hal::Device& device, Background& background) : device_(device), background_(background) {}

  // A block of at least that size: at once if one is idle. Nothing makes way for an optional one.
  Lent OnDevice(uint64_t size, bool optional = false) { return Borrow({size, false}, optional); }
  Lent OnHost(uint64_t size) { return Borrow({size, true}, false); }
  void DropIdle();

 private:
  Lent Borrow(Need need, bool optional);
  // Null if none is idle.
  Loan Take(Need need);
  Loan Lend(Need need, std::shared_ptr<Block> block);
  void Return(Need need, std::shared_ptr<Block> block);

  hal::Device& device_;
  Background& background_;
  std::map<Need, std::vector<std::shared_ptr<Block>>> idle_;
  uint64_t idle_bytes_ = 0;
  size_t idle_blocks_ = 0;
  uint64_t last_serial_ = 0;
};

}  // namespace shunter::worker
