#include "server/worker/executor.h"

#include <unistd.h>

#include <cstring>
#include <map>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/support/copier.h"
#include "tests/support/fake/device.h"

namespace shunter::worker {
namespace {

using absl::StatusCode;
using test::Fails;

// Module 1 is the copier, buffer 1 is on the device and buffer 2 is staging.
class ExecutorTest : public testing::TestWithParam<hal::Capabilities> {
 protected:
  static constexpr uint64_t kSize = 4096;

  void SetUp() override {
    fd_ = test::CopierFile();
    ASSERT_OK(Do("load_module { key: 1 }"));
    ASSERT_OK(Do("create_buffer { handle: 1 size: 4096 }"));
    fd_ = CreateSharedMemory("test", kSize).value();
    staging_ = Mapping::Shared(fd_.get(), kSize, Mapping::Access::kReadWrite).value();
    ASSERT_OK(Do("create_buffer { handle: 2 size: 4096 imported: HOST staging: true }"));
  }

  uint64_t Send(const std::string& text) {
    auto request = test::Parse<internal::Request>(text);
    request.set_id(++last_id_);
    executor_.Handle(std::move(request), Time());
    return last_id_;
  }

  template <typename Condition>
  void RunUntil(Condition condition) {
    while (!condition()) {
      for (const hal::Ticket ticket : device_.Runnable()) device_.End(ticket);
      if (!executor_.Step(Time())) std::this_thread::yield();
    }
  }

  absl::Status Await(uint64_t id) {
    RunUntil([&] { return replies_.contains(id); });
    return replies_[id];
  }

  absl::Status Do(const std::string& text) { return Await(Send(text)); }

  static std::string Submit(const std::string& submission) {
    return "submit { module: 1 submission { " + submission + " } }";
  }

  // x is at 0, y at 1024 and w at 2048, unless `y` says otherwise.
  static std::string Call(int size, int buffer = 2, const std::string& y = "offset: 1024") {
    const std::string in = absl::StrCat(" buffer: ", buffer, " ");
    return absl::StrCat("call { inputs { name: 'x' type: U8 shape: ", size, in, "}",
                        "outputs { name: 'w' offset: 2048", in, "} outputs { name: 'y'", in, y,
                        "} }");
  }

  char* staged() const { return reinterpret_cast<char*>(staging_.bytes().data()); }

  fake::Device device_{GetParam()};
  UniqueFd fd_;
  Mapping staging_;
  uint64_t last_id_ = 0;
  std::map<uint64_t, absl::Status> replies_;
  Executor executor_{
      device_,
      {.reply = [this](uint64_t id, const auto& status, auto*) { replies_[id] = status; },
       .take_fd = [this] { return std::move(fd_); },
       .wake = [] {}},
      {}};
};

INSTANTIATE_TEST_SUITE_P(Devices, ExecutorTest, testing::Values(fake::kChaining, fake::kPlain));

TEST_P(ExecutorTest, CallReadsAndWritesStaging) {
  std::memcpy(staged(), "hello", 6);
  ASSERT_OK(Do(Submit(Call(5))));
  EXPECT_STREQ(staged() + 1024, "hello");
  EXPECT_STREQ(staged() + 2048, "abcd");
}

TEST_P(ExecutorTest, WeightsLoadOnceAndEachShapeIsPreparedOnce) {
  const uint64_t first = Send(Submit(Call(5)));
  EXPECT_OK(Do(Submit(Call(5, 1))));
  EXPECT_OK(Await(first));
  EXPECT_OK(Do(Submit(Call(0))));
  EXPECT_OK(Do(Submit(Call(5))));
  EXPECT_EQ(device_.plans_prepared, 2);
  EXPECT_EQ(device_.weights_loaded, 1);
}

TEST_P(ExecutorTest, LeastRecentlyUsedProgramIsDropped) {
  constexpr int kCapacity = ProgramCache::kMaxPrograms;
  for (int size = 0; size < kCapacity; ++size) ASSERT_OK(Do(Submit(Call(size))));
  for (const int size : {0, kCapacity, 0}) ASSERT_OK(Do(Submit(Call(size))));
  EXPECT_EQ(device_.plans_prepared, kCapacity + 1);
  ASSERT_OK(Do(Submit(Call(1))));
  EXPECT_EQ(device_.plans_prepared, kCapacity + 2);
}

TEST_P(ExecutorTest, WaitingWorkKeepsItsBufferAndModuleAndThenLetsThemGo) {
  const uint64_t waiting = Send(Submit("waits { timeline: 9 value: 1 }" + Call(5, 1)));
  for (const char* request : {"release_buffer: 1", "release_buffer: 2", "unload_module: 1"}) {
    Send(request);
  }
  EXPECT_TRUE(Fails(Do(Submit("fill { buffer: 1 }")), StatusCode::kNotFound));
  // The memory thread works in order, so what was released before this has been freed.
  ASSERT_OK(Do("create_buffer { handle: 3 }"));
  EXPECT_EQ(device_.bytes_allocated, kSize + 4);
  Send("update_timeline { handle: 9 value: 1 }");
  EXPECT_OK(Await(waiting));
  RunUntil([&] { return device_.bytes_allocated == 0; });
}

TEST_P(ExecutorTest, WorkCanBeCancelledWhileItIsBeingPrepared) {
  const uint64_t id = Send(Submit(Call(7)));
  Send(absl::StrCat("cancel: ", id));
  EXPECT_TRUE(Fails(Await(id), StatusCode::kCancelled));
  EXPECT_OK(Do(Submit(Call(7))));
}

TEST_P(ExecutorTest, BadRangesAreRefusedByName) {
  const auto refused = [this](const std::string& work, StatusCode code, const char* text) {
    EXPECT_TRUE(Fails(Do(Submit(work)), code, text)) << work;
  };
  refused(Call(5, 1, "offset: 4096"), StatusCode::kOutOfRange, "output \"y\" needs 5 bytes");
  refused(Call(32, 1, "offset: 18446744073709551600"), StatusCode::kOutOfRange, "holds 4096");
  refused(Call(5, 1, "offset: 1025"), StatusCode::kInvalidArgument, "alignment, 16");
  refused(Call(17, 1, "offset: 16"), StatusCode::kInvalidArgument, "overlaps input \"x\"");
  refused(Call(5, 1, "offset: 64 type: U8 shape: 6"), StatusCode::kInvalidArgument, "u8[5]");
  refused(Call(-1), StatusCode::kInvalidArgument, "-1");
  refused("fill { buffer: 1 offset: 1 size: 18446744073709551615 }", StatusCode::kOutOfRange,
          "fill");
  refused("fill { buffer: 1 byte: 256 }", StatusCode::kInvalidArgument, "255");
  refused("copy { source: 1 destination: 1 destination_offset: 3 size: 4 }",
          StatusCode::kInvalidArgument, "overlaps");
  EXPECT_TRUE(
      Fails(Do("create_buffer { handle: 3 size: 99999999 }"), StatusCode::kResourceExhausted));
  EXPECT_OK(Do(Submit("timeout_microseconds: 18446744073709551615 " + Call(5))));
}

}  // namespace
}  // namespace shunter::worker
