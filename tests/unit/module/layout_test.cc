#include <algorithm>
#include <bitset>
#include <random>

#include "server/module/dependencies.h"
#include "server/module/library_call.h"
#include "server/module/limits.h"
#include "server/module/scratch_layout.h"
#include "tests/support/status_matchers.h"

namespace shunter::module {
namespace {

TEST(ScratchLayout, AChainNeedsTwoBuffers) {
  std::vector<Lifetime> chain(5000);
  for (uint32_t i = 0; i < chain.size(); ++i) chain[i] = {1000, i, i + 1};
  EXPECT_EQ(LayOutScratch(chain).value().size, 2048);
}

TEST(ScratchLayout, NeighbouringGapsJoin) {
  const Lifetime buffers[] = {{256, 0, 0}, {256, 0, 2}, {256, 0, 1}, {1024, 3, 3}};
  EXPECT_EQ(LayOutScratch(buffers).value().size, 1024);
}

TEST(ScratchLayout, TheTotalIsLimited) {
  const Lifetime buffers[] = {{kMaxBytes, 0, 1}, {1, 1, 1}};
  EXPECT_TRUE(test::Fails(LayOutScratch(buffers), absl::StatusCode::kInvalidArgument,
                          "the limit is 256.0 TiB"));
}

TEST(ScratchLayout, RandomLiveBuffersNeverShareBytes) {
  std::mt19937 random(3);
  for (int round = 0; round < 200; ++round) {
    std::vector<Lifetime> buffers(60);
    std::vector<uint64_t> live(70);
    for (Lifetime& buffer : buffers) {
      buffer.size = random() % 8 == 0 ? 0 : random() % 20000;
      buffer.first = random() % 60;
      buffer.last = buffer.first + random() % 10;
      for (uint32_t time = buffer.first; time <= buffer.last; ++time) live[time] += buffer.size;
    }
    ASSERT_OK_AND_ASSIGN(const ScratchLayout layout, LayOutScratch(buffers));
    ASSERT_LE(layout.size, 2 * std::ranges::max(live));
    for (size_t i = 0; i < buffers.size(); ++i) {
      ASSERT_EQ(layout.offsets[i] % 256, 0);
      ASSERT_LE(layout.offsets[i] + buffers[i].size, layout.size);
      for (size_t j = 0; j < i; ++j) {
        ASSERT_FALSE(buffers[i].first <= buffers[j].last && buffers[j].first <= buffers[i].last &&
                     Overlap({.offset = layout.offsets[i], .size = buffers[i].size},
                             {.offset = layout.offsets[j], .size = buffers[j].size}));
      }
    }
  }
}

// One range read and one written by each.
struct Touch {
  hal::Range read;
  hal::Range written;
};

std::vector<hal::Command> Ordered(const std::vector<Touch>& touches) {
  std::vector<hal::Command> commands(touches.size());
  for (size_t i = 0; i < touches.size(); ++i) {
    commands[i].operation =
        hal::Dispatch{.arguments = {hal::BufferArgument{touches[i].read},
                                    hal::BufferArgument{touches[i].written, true}}};
  }
  FindDependencies(commands);
  return commands;
}

// Compares every pair of commands.
void CheckRandomCommands(std::mt19937& random, size_t count, uint64_t extent) {
  const auto range = [&] {
    return hal::Range{hal::Range::Space::kBinding, static_cast<uint32_t>(random() % 2),
                      random() % extent, random() % 12};
  };
  std::vector<Touch> touches(count);
  for (Touch& touch : touches) touch = {range(), range()};
  const std::vector<hal::Command> commands = Ordered(touches);
  const auto conflict = [&](size_t i, size_t j) {
    return Overlap(touches[i].written, touches[j].written) ||
           Overlap(touches[i].written, touches[j].read) ||
           Overlap(touches[i].read, touches[j].written);
  };
  std::vector<std::bitset<2 * kDependencyWindow>> ancestors(count);
  for (size_t i = 0; i < count; ++i) {
    for (const uint32_t earlier : commands[i].after) ancestors[i] |= ancestors.at(earlier);
    for (const uint32_t earlier : commands[i].after) {
      ASSERT_LT(earlier, i);
      ASSERT_FALSE(ancestors[i][earlier]) << "implied by another";
      ASSERT_TRUE(conflict(i, earlier) || i == kDependencyWindow || earlier == kDependencyWindow)
          << "needless";
      ancestors[i].set(earlier);
    }
    for (size_t j = 0; j < i; ++j)
      ASSERT_TRUE(ancestors[i][j] || !conflict(i, j)) << j << " and " << i;
  }
}

TEST(Dependencies, AreExactlyTheConflictsThatNoOthersImply) {
  std::mt19937 random(4);
  for (int round = 0; round < 100; ++round) CheckRandomCommands(random, 40, 10 + 3 * round);
  CheckRandomCommands(random, kDependencyWindow + 100, 1000);
}

TEST(Dependencies, EdgesStayLinearWhenManyReadersFollowManyWriters) {
  constexpr uint64_t kEach = 4 * kDependencyWindow;
  std::vector<Touch> touches(2 * kEach);
  for (uint64_t i = 0; i < touches.size(); ++i) {
    touches[i] = {.read = {.size = i < kEach ? 0 : kEach}, .written = {.offset = i, .size = 1}};
  }
  size_t edges = 0;
  for (const hal::Command& command : Ordered(touches)) edges += command.after.size();
  EXPECT_LE(edges, 2 * touches.size());
}

}  // namespace
}  // namespace shunter::module
