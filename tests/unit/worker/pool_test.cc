#include "server/worker/pool.h"

#include <deque>
#include <random>

#include "server/worker/nans.h"
#include "tests/support/fake/device.h"
#include "tests/support/status_matchers.h"

namespace shunter::worker {
namespace {

class PoolTest : public testing::Test {
 protected:
  // False if the device is full.
  bool Allocate(Pool::Pooled& buffer) {
    while (!(buffer.extent = pool_.Carve(buffer.size()))) {
      const Outcome grown = pool_.Grow(buffer.size());
      while (grown->pending()) background_.Deliver(Time());
      if (grown->failed()) return false;
    }
    return true;
  }

  void Run(std::vector<hal::Operation> operations) {
    const auto pins = pool_.Bind(operations);
    ASSERT_OK(pins);
    device_.End(device_.Issue(0, {}, operations));
  }

  std::string Read(const Pool::Pooled& buffer) {
    std::string bytes(buffer.size(), '\0');
    const auto host = device_.ImportHost(std::as_writable_bytes(std::span(bytes))).value();
    Run({hal::Transfer{{&buffer, 0, bytes.size()}, {host.get(), 0, bytes.size()}}});
    return bytes;
  }

  void Write(const Pool::Pooled& buffer, std::string bytes) {
    const auto host = device_.ImportHost(std::as_writable_bytes(std::span(bytes))).value();
    Run({hal::Transfer{{host.get(), 0, bytes.size()}, {&buffer, 0, bytes.size()}}});
  }

  fake::Device device_{fake::kPlain};
  Background background_{[] {}, {[](const Background::Plea& plea) { plea.give_up(); }}};
  Pool pool_{device_, background_, fake::Device::kMemoryBytes};
};

TEST_F(PoolTest, CompactionKeepsEveryByteAndClosesTheGaps) {
  std::mt19937 random(1);
  // No usual slab fits on the fake, so this makes four of a quarter of it.
  std::deque<Pool::Pooled> quarters;
  for (int i = 0; i < 4; ++i) ASSERT_TRUE(Allocate(quarters.emplace_back(1 << 18)));
  quarters.clear();
  std::list<std::pair<Pool::Pooled, std::string>> live;
  size_t moved = 0;
  for (int round = 0; round < 20; ++round) {
    do {
      std::string bytes(random() % 20000, '\0');
      std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
      live.emplace_back(Pool::Pooled(bytes.size()), bytes);
      if (Allocate(live.back().first)) Write(live.back().first, bytes);
    } while (live.back().first.extent);
    live.remove_if([&](const auto& each) { return !each.first.extent || random() % 3 > 0; });
    pool_.Freeze();
    const std::vector<hal::Operation> moves = pool_.Compact();
    for (const hal::Operation& move : moves) {
      const auto& [from, to] = std::get<hal::Transfer>(move);
      EXPECT_TRUE(from.memory != to.memory || to.offset + to.size <= from.offset);
    }
    moved += moves.size();
    Run(moves);
    pool_.Thaw();
    for (const auto& [buffer, bytes] : live) ASSERT_EQ(Read(buffer), bytes);
    Pool::Pooled whole(1 << 18);
    EXPECT_TRUE(Allocate(whole));
  }
  EXPECT_GT(moved, 100);
}

TEST_F(PoolTest, SmallRequestsAtOneTimeShareASlab) {
  const std::array grown = {pool_.Grow(1024), pool_.Grow(1024), pool_.Grow(1024)};
  while (grown.back()->pending()) background_.Deliver(Time());
  EXPECT_EQ(device_.bytes_allocated, 1024);
}

TEST_F(PoolTest, FreedMemoryWaitsForTheWorkThatHasIt) {
  Pool::Pooled first(fake::Device::kMemoryBytes), second(fake::Device::kMemoryBytes);
  ASSERT_TRUE(Allocate(first));
  std::vector<hal::Operation> operations = {hal::Clear{{&first, 0, 1}}};
  Pool::Pins pins = pool_.Bind(operations).value();
  first.extent = nullptr;
  EXPECT_TRUE(pool_.pinned());
  EXPECT_FALSE(Allocate(second));
  pins = nullptr;
  EXPECT_TRUE(Allocate(second));
}

TEST(Nans, AreFoundInEachTypeButNotBetweenElements) {
  const auto check = [](DataType type, auto infinity) {
    const std::array<decltype(infinity), 4> values = {
        infinity, static_cast<decltype(infinity)>(~0), infinity,
        static_cast<decltype(infinity)>(infinity + 1)};
    const auto bytes = std::as_bytes(std::span(values));
    EXPECT_OK(CheckForNans({{}, type, {2}, {2}}, bytes));
    EXPECT_TRUE(test::Fails(CheckForNans({{}, type, {2}, {3}}, bytes), absl::StatusCode::kAborted,
                            "at [1]"));
    EXPECT_TRUE(test::Fails(CheckForNans({{}, type, {2, 2}, {1, 2}}, bytes),
                            absl::StatusCode::kAborted, "at [1,0]"));
  };
  check(DataType::kF16, uint16_t{0xFC00});
  check(DataType::kBf16, uint16_t{0x7F80});
  check(DataType::kF32, uint32_t{0xFF80'0000});
  check(DataType::kF64, uint64_t{0x7FF0'0000'0000'0000});
}

}  // namespace
}  // namespace shunter::worker
