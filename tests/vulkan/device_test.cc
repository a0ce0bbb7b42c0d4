// The first Vulkan device as a worker uses it: its budget, scratch, indirect dispatch and times.

#include <deque>
#include <thread>

#include "backends/vulkan/backend.h"
#include "tests/support/status_matchers.h"

namespace shunter::vulkan {
namespace {

using test::Fails;
using Space = hal::Range::Space;
using enum absl::StatusCode;

constexpr uint64_t kMiB = 1 << 20;
constexpr uint32_t kCount[] = {
#include "count.inc"
};

class Device : public testing::Test {
 protected:
  // Word `index` of the host's page.
  hal::Span Word(uint32_t index, uint32_t count = 1) { return {host_.get(), 4 * index, 4 * count}; }

  hal::Executable* Prepare(hal::Plan plan) {
    return executables_.emplace_back(device_->Prepare(std::move(plan), {{count_.get()}}).value())
        .get();
  }

  // Copies binding 0 to binding 1, by way of scratch.
  hal::Executable* PrepareRelay(uint64_t scratch_size) {
    const hal::Range scratch = {.offset = scratch_size - 4, .size = 4};
    return Prepare({"m/e",
                    {{4, 4}, {4, 4, true}},
                    scratch_size,
                    {{"in", hal::Copy{{Space::kBinding, 0, 0, 4}, scratch}},
                     {"out", hal::Copy{scratch, {Space::kBinding, 1, 0, 4}}, {0}}}});
  }

  void Issue(uint32_t lane, hal::Operation operation) {
    device_->Issue(lane, {}, {&issued_.emplace_back(std::move(operation)), 1});
  }

  std::vector<hal::Completion> Finish() {
    std::vector<hal::Completion> completions;
    for (; completions.size() < issued_.size(); std::this_thread::yield()) {
      device_->Poll(completions);
    }
    issued_.clear();
    for (const hal::Completion& completion : completions) EXPECT_OK(completion.status);
    return completions;
  }

  // Runs the relay with a new value, on each of the first `lanes` at once.
  void CheckRelay(hal::Executable* relay, uint32_t lanes = 1) {
    for (uint32_t lane = 0; lane < lanes; ++lane) {
      page_[lane] = ++value_;
      Issue(lane, hal::Run{relay, {Word(lane), Word(8 + lane)}});
    }
    Finish();
    for (uint32_t lane = 0; lane < lanes; ++lane) EXPECT_EQ(page_[8 + lane], page_[lane]);
  }

  alignas(4096) std::array<int32_t, 1024> page_ = {};
  std::unique_ptr<hal::Device> device_ = GetBackend().open({.memory_budget = 16 * kMiB}).value();
  std::unique_ptr<hal::Memory> host_ =
      device_->ImportHost(std::as_writable_bytes(std::span(page_))).value();
  std::unique_ptr<hal::Kernel> count_ = device_
                                            ->LoadKernel({"count",
                                                          {{.architecture = "vulkan1.2",
                                                            .bytes = as_bytes(std::span(kCount)),
                                                            .symbol = "main",
                                                            .spirv = {.buffers = 1}}}})
                                            .value();
  std::vector<std::unique_ptr<hal::Executable>> executables_;
  std::deque<hal::Operation> issued_;
  int32_t value_ = 0;
};

TEST_F(Device, BudgetCountsWhatIsHandedOutAndNotSlabs) {
  const std::vector<std::byte> bytes(2 * kMiB);
  {
    ASSERT_OK_AND_ASSIGN(const auto small, device_->Allocate(1));
    EXPECT_EQ(device_->bytes_in_use(), hal::kAlignment);
  }
  {
    ASSERT_OK_AND_ASSIGN(const auto plain, device_->Allocate(kMiB));
    ASSERT_OK_AND_ASSIGN(const auto shared, device_->AllocateShared(4 * kMiB));
    ASSERT_OK_AND_ASSIGN(const auto weight, device_->LoadWeight(bytes));
    ASSERT_OK_AND_ASSIGN(const auto program, device_->Prepare({.scratch_size = 8 * kMiB}, {}));
    EXPECT_EQ(device_->bytes_in_use(), 15 * kMiB);
    const auto refused = [](const auto& result) {
      return Fails(result, kResourceExhausted, "1.0 MiB of its 16.0 MiB budget is free");
    };
    EXPECT_TRUE(refused(device_->Allocate(2 * kMiB)));
    EXPECT_TRUE(refused(device_->AllocateShared(2 * kMiB)));
    EXPECT_TRUE(refused(device_->LoadWeight(bytes)));
    EXPECT_TRUE(refused(device_->Prepare({.scratch_size = 10 * kMiB}, {})));
  }
  device_->Trim();
  EXPECT_EQ(device_->bytes_in_use(), 0);
  EXPECT_OK(device_->LoadWeight(bytes));
}

TEST_F(Device, RecordingsFollowScratchWhenItMoves) {
  hal::Executable* small = PrepareRelay(kMiB);
  CheckRelay(small);
  CheckRelay(PrepareRelay(4 * kMiB));
  EXPECT_EQ(device_->bytes_in_use(), 4 * kMiB);
  CheckRelay(small);
  executables_.pop_back();
  EXPECT_EQ(device_->bytes_in_use(), kMiB);
  CheckRelay(small);
}

TEST_F(Device, RecordingsAreNotTakenForThoseOfMemoryThatHasGone) {
  hal::Executable* relay = PrepareRelay(kMiB);
  // More than a lane keeps.
  for (int round = 1; round < 100; ++round) {
    ASSERT_OK_AND_ASSIGN(const auto memory, device_->Allocate(round % 2 == 0 ? 8 : kMiB));
    const hal::Span in = {memory.get(), 0, 4};
    const hal::Span out = {memory.get(), 4, 4};
    Issue(0, hal::Clear{in, static_cast<uint8_t>(round)});
    Issue(0, hal::Run{relay, {in, out}});
    Issue(0, hal::Transfer{out, Word(0)});
    Finish();
    ASSERT_EQ(page_[0], round * 0x01010101);
  }
}

TEST_F(Device, ALaneThatOverlapsGetsScratchWhichTrimTakesBack) {
  if (device_->info().capabilities.compute_lanes < 2) GTEST_SKIP() << "it has one compute lane";
  hal::Executable* relay = PrepareRelay(kMiB);
  EXPECT_EQ(device_->bytes_in_use(), kMiB);
  while (device_->bytes_in_use() < 2 * kMiB) CheckRelay(relay, 2);
  for (int round = 0; round < 10; ++round) CheckRelay(relay, 2);
  device_->Trim();
  EXPECT_EQ(device_->bytes_in_use(), kMiB);
  CheckRelay(relay, 2);
}

TEST_F(Device, AnIndirectDispatchClampsTheCountsThatItFinds) {
  const hal::Range total = {Space::kBinding, 1, 0, 4};
  const auto workgroups = [&](std::vector<int32_t> counts) {
    // Once as they are bound, off any alignment, and once as an earlier command leaves them.
    const hal::Range bound = {Space::kBinding, 0, 0, 4 * counts.size()};
    const hal::Range copied = {.offset = 20, .size = bound.size};
    const auto dispatch = [&](const hal::Range& from) {
      return hal::Dispatch{0, {4, 3, 2}, {hal::BufferArgument{total, true}}, from};
    };
    hal::Executable* twice = Prepare({"m/e",
                                      {{bound.size, 4}, {4, 256, true}},
                                      32,
                                      {{"first", dispatch(bound)},
                                       {"copy", hal::Copy{bound, copied}},
                                       {"second", dispatch(copied), {0, 1}}}});
    std::ranges::copy(counts, &page_[1]);
    page_[64] = 0;
    Issue(0, hal::Run{twice, {Word(1, counts.size()), Word(64)}});
    Finish();
    EXPECT_TRUE(std::equal(counts.begin(), counts.end(), &page_[1]));
    return page_[64];
  };
  EXPECT_EQ(workgroups({3}), 2 * (3 * 3 * 2));
  EXPECT_EQ(workgroups({INT32_MAX, 2}), 2 * (4 * 2 * 2));
  EXPECT_EQ(workgroups({2, 9, 1}), 2 * (2 * 3 * 1));
  EXPECT_EQ(workgroups({0}), 0);
  EXPECT_EQ(workgroups({2, 2, -1}), 0);
}

TEST_F(Device, OnlyWorkIssuedWhileTimingIsOnHasTimes) {
  ASSERT_OK_AND_ASSIGN(const auto memory, device_->Allocate(kMiB));
  // Enough to use each query again.
  for (int round = 0; round < 20; ++round) {
    const Time before = Clock::now();
    for (const bool on : {false, true, true, false}) {
      device_->TimeWork(on);
      Issue(0, hal::Clear{{memory.get(), 0, kMiB}});
    }
    const std::vector<hal::Completion> ended = Finish();
    ASSERT_TRUE(!ended[0].times && ended[1].times && ended[2].times && !ended[3].times);
    EXPECT_LT(ended[1].times->first, ended[1].times->second);
    EXPECT_TRUE(std::ranges::is_sorted(std::array{before, ended[1].times->first,
                                                  ended[1].times->second, ended[2].times->first,
                                                  ended[2].times->second, Clock::now()}));
  }
  device_->TimeWork(true);
  Issue(device_->info().capabilities.compute_lanes, hal::Clear{Word(0), 1});
  Finish();
  EXPECT_EQ(page_[0], 0x01010101);
}

}  // namespace
}  // namespace shunter::vulkan
