// A Vulkan application's view of the daemon at $SHUNTER_ADDRESS. test_interop.py chooses the
// drivers on both sides, and which of these suites they should pass.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <optional>
#include <source_location>
#include <vector>

#include "clients/examples/vulkan/renderer.h"

namespace shunter::client {
namespace {

using ::testing::Each;
using ::testing::ElementsAreArray;
using ::testing::HasSubstr;

constexpr uint32_t kCount = 1000;
constexpr uint64_t kBytes = kCount * sizeof(float);
constexpr VkBufferUsageFlags kUsage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;
constexpr auto kOpaque = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;
constexpr uint64_t kFailed = VulkanSemaphore::kFailed;

template <typename T>
T Take(absl::StatusOr<T> result, std::source_location where = std::source_location::current()) {
  if (result.ok()) return *std::move(result);
  std::cerr << "line " << where.line() << ": " << result.status() << '\n';
  std::_Exit(EXIT_FAILURE);
}

MATCHER_P2(FailsWith, code, text, "") {
  *result_listener << arg.status();
  return arg.status().code() == code &&
         testing::Value(std::string(arg.status().message()), HasSubstr(text));
}

std::vector<float> Frame(float first) {
  std::vector<float> values(kCount);
  std::iota(values.begin(), values.end(), first);
  return values;
}

std::vector<float> Download(const Buffer& buffer) {
  std::vector<float> values(kCount);
  EXPECT_EQ(buffer.Read(std::as_writable_bytes(std::span(values))), absl::OkStatus());
  return values;
}

class Application : public testing::Test {
 protected:
  explicit Application(std::string_view without = "") : renderer_(without) {}

  Timeline NewTimeline() { return Take(client_.CreateTimeline()); }

  VulkanSemaphore Import(const Timeline& timeline) {
    const VkExternalSemaphoreHandleTypeFlags types = vulkan_.semaphore_handle_types();
    return Take(vulkan_.ImportSemaphore(renderer_.CreateTimeline(types), types, timeline));
  }

  void Signal(VkSemaphore semaphore, uint64_t value) {
    const VkSemaphoreSignalInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_SIGNAL_INFO, nullptr, semaphore,
                                        value};
    ASSERT_EQ(vkSignalSemaphore(renderer_.handles().device, &info), VK_SUCCESS);
  }

  // What the application's own queue finds in the buffer.
  std::vector<float> See(VkBuffer buffer) {
    const Renderer::Array seen = renderer_.CreateArray(kCount);
    const Renderer::Point end = {renderer_.CreateTimeline(0), 1};
    renderer_.Add(buffer, seen, {}, end);
    renderer_.Wait(end);
    return {seen.values.begin(), seen.values.end()};
  }

  void Draw(VkBuffer buffer, uint32_t frame) {
    const Renderer::Point end = {renderer_.CreateTimeline(0), 1};
    renderer_.Draw(buffer, kCount, frame, end);
    renderer_.Wait(end);
  }

  void ExpectBothSidesSee(const VulkanBuffer& shared) {
    EXPECT_THAT(See(shared.handle()), Each(0));
    Draw(shared.handle(), 3);
    EXPECT_THAT(Download(shared.buffer()), ElementsAreArray(Frame(3)));
    const std::vector<float> written = Frame(9);
    ASSERT_EQ(shared.buffer().Write(std::as_bytes(std::span(written))), absl::OkStatus());
    EXPECT_THAT(See(shared.handle()), ElementsAreArray(written));
  }

  pid_t WorkerPid() {
    for (const Device& each : Take(client_.ListDevices()).devices) {
      if (each.name == device_) return each.worker_pid;
    }
    std::abort();
  }

  Renderer renderer_;
  const Client client_ = Take(Client::Connect());
  const Vulkan vulkan_ = Take(Vulkan::Attach(client_, renderer_.handles()));
  const std::string device_ = vulkan_.device();
};

// With any drivers.
using Memory = Application;
using Semaphores = Application;

TEST_F(Memory, BothSidesSeeEachOthersWritesToANewBuffer) {
  ExpectBothSidesSee(Take(vulkan_.CreateBuffer(device_, kBytes, kUsage)));
}

TEST_F(Semaphores, ASemaphoreStartsAtItsTimelinesValueAndFollowsIt) {
  const Timeline timeline = NewTimeline();
  ASSERT_EQ(timeline.Signal(3), absl::OkStatus());
  const VulkanSemaphore out = Take(vulkan_.ExportTimeline(timeline));
  EXPECT_EQ(renderer_.Wait({out.handle(), 1}), 3);
  Take(client_.CreateQueue("cpu:0")).Submit({.signals = {{timeline, uint64_t{1} << 30}}});
  EXPECT_EQ(renderer_.Wait({out.handle(), 4}), uint64_t{1} << 30);
}

TEST_F(Semaphores, ASemaphoreReleasesWorkOnEveryDevice) {
  const Timeline timeline = NewTimeline();
  const VulkanSemaphore in = Import(timeline);
  for (uint64_t value = 1; const std::string& device : {device_, std::string("cpu:0")}) {
    const Submission held =
        Take(client_.CreateQueue(device)).Submit({.waits = {{timeline, value}}});
    // Later work on the same device passes it, so no queue of the device is parked.
    const Buffer buffer = Take(client_.CreateBuffer(device, kBytes));
    const Queue other = Take(client_.CreateQueue(device));
    ASSERT_EQ(other.Submit({.operation = Fill{buffer, 0, kBytes, 1}}).Wait(), absl::OkStatus());
    EXPECT_FALSE(held.done());
    Signal(in.handle(), value);
    EXPECT_EQ(held.Wait(), absl::OkStatus());
    EXPECT_EQ(Take(timeline.Wait(value)), value);
    ++value;
  }
}

TEST_F(Semaphores, OneTimelineGoesBothWays) {
  const Timeline timeline = NewTimeline();
  const VulkanSemaphore in = Import(timeline);
  const VulkanSemaphore out = Take(vulkan_.ExportTimeline(timeline));
  const Queue queue = Take(client_.CreateQueue(device_));
  for (uint64_t value = 1; value < 40; value += 2) {
    queue.Submit({.waits = {{timeline, value}}, .signals = {{timeline, value + 1}}});
    Signal(in.handle(), value);
    ASSERT_EQ(renderer_.Wait({out.handle(), value + 1}), value + 1);
  }
}

TEST_F(Semaphores, FailedWorkReleasesTheApplicationsQueueAndEarlierValuesStayGood) {
  const VulkanBuffer shared = Take(vulkan_.CreateBuffer(device_, kBytes, kUsage));
  const Timeline timeline = NewTimeline();
  const VulkanSemaphore out = Take(vulkan_.ExportTimeline(timeline));
  const Renderer::Point end = {renderer_.CreateTimeline(0), 1};
  renderer_.Add(shared.handle(), renderer_.CreateArray(kCount), {out.handle(), 2}, end);
  const Queue queue = Take(client_.CreateQueue(device_));
  queue.Submit({.signals = {{timeline, 1}}});
  queue.Submit({.operation = Call{.module = "absent"}, .signals = {{timeline, 2}}});
  renderer_.Wait(end);
  EXPECT_EQ(renderer_.Wait({out.handle(), 2}), kFailed);
  EXPECT_EQ(Take(timeline.Wait(1)), 1);
  EXPECT_THAT(timeline.Wait(2), FailsWith(absl::StatusCode::kCancelled, "absent"));
}

TEST_F(Semaphores, TheHighestValueFailsTheTimeline) {
  const Timeline timeline = NewTimeline();
  const VulkanSemaphore in = Import(timeline);
  const Submission held = Take(client_.CreateQueue(device_)).Submit({.waits = {{timeline, 1}}});
  Signal(in.handle(), kFailed);
  EXPECT_EQ(held.Wait().code(), absl::StatusCode::kAborted);
  EXPECT_THAT(timeline.Wait(1), FailsWith(absl::StatusCode::kAborted, "application's semaphore"));
}

TEST_F(Semaphores, ClosingTheClientReleasesWaits) {
  const VulkanSemaphore out = Take(vulkan_.ExportTimeline(NewTimeline()));
  client_.Close();
  EXPECT_EQ(renderer_.Wait({out.handle(), 1}), kFailed);
}

TEST_F(Semaphores, AGrantedTimelineIsWaitedOnAndFailsWithItsSignaller) {
  const Client owner = Take(Client::Connect());
  const Timeline original = Take(owner.CreateTimeline());
  const Timeline granted = Take(client_.AcceptTimeline(Take(original.Grant(/*may_signal=*/false))));
  VkSemaphore own = renderer_.CreateTimeline(0);
  EXPECT_THAT(vulkan_.ImportSemaphore(own, 0, granted),
              FailsWith(absl::StatusCode::kPermissionDenied, "waiting only"));
  EXPECT_THAT(vulkan_.ExportTimeline(original),
              FailsWith(absl::StatusCode::kInvalidArgument, "another client"));
  const VulkanSemaphore out = Take(vulkan_.ExportTimeline(granted));
  ASSERT_EQ(original.Signal(1), absl::OkStatus());
  EXPECT_EQ(renderer_.Wait({out.handle(), 1}), 1);
  owner.Close();
  EXPECT_EQ(renderer_.Wait({out.handle(), 2}), kFailed);
}

TEST_F(Semaphores, ADroppedSemaphorePassesOnItsLastValueAndNoLaterOne) {
  const Timeline timeline = NewTimeline();
  std::optional in = Import(timeline);
  VkSemaphore handle = in->handle();
  Signal(handle, 5);
  in.reset();
  Signal(handle, 9);
  EXPECT_EQ(Take(timeline.Wait(5)), 5);
  // A trip through the worker, which would have passed 9 on.
  const Queue queue = Take(client_.CreateQueue(device_));
  ASSERT_EQ(queue.Submit({.signals = {{timeline, 6}}}).Wait(), absl::OkStatus());
  EXPECT_EQ(Take(timeline.Wait(6)), 6);
}

TEST_F(Memory, BadArgumentsAreRefused) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_THAT(Vulkan::Attach(client_, {}), FailsWith(kInvalid, "every field"));
  EXPECT_THAT(vulkan_.CreateBuffer(device_, 0, kUsage), FailsWith(kInvalid, "empty"));
  EXPECT_THAT(vulkan_.CreateBuffer(device_, 4, 0), FailsWith(kInvalid, "usage"));
  EXPECT_THAT(vulkan_.CreateBuffer(device_, 4, VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT),
              FailsWith(kInvalid, "device address"));
  EXPECT_THAT(vulkan_.CreateBuffer("vulkan:63", 4, kUsage),
              FailsWith(absl::StatusCode::kNotFound, "vulkan:63"));
  EXPECT_THAT(vulkan_.ImportMemory(device_, VK_NULL_HANDLE, 4, 0), FailsWith(kInvalid, "null"));
  EXPECT_THAT(vulkan_.ImportSemaphore(VK_NULL_HANDLE, 0, NewTimeline()),
              FailsWith(kInvalid, "null"));
  const Timeline released = NewTimeline();
  ASSERT_EQ(released.Release(), absl::OkStatus());
  EXPECT_THAT(vulkan_.ExportTimeline(released), FailsWith(absl::StatusCode::kNotFound, "released"));
}

// Both sides have one driver, which shares memory by fd.
using MemoryFds = Application;

TEST_F(MemoryFds, TheApplicationsMemoryBecomesABuffer) {
  const Renderer::Array own = renderer_.CreateArray(kCount, kOpaque);
  const Buffer buffer =
      Take(vulkan_.ImportMemory(device_, own.memory, own.allocated, own.memory_type));
  Draw(own.buffer, 7);
  EXPECT_THAT(Download(buffer), ElementsAreArray(Frame(7)));
  const Buffer elsewhere = Take(client_.CreateBuffer("cpu:0", kBytes));
  const Queue queue = Take(client_.CreateQueue(device_));
  queue.Submit({.operation = Copy{buffer, 0, elsewhere, 0, kBytes}});
  ASSERT_EQ(queue.Submit({.operation = Fill{buffer, 0, kBytes, 0}}).Wait(), absl::OkStatus());
  EXPECT_THAT(Download(elsewhere), ElementsAreArray(Frame(7)));
  EXPECT_THAT(See(own.buffer), Each(0));
  // It can be passed on, as any buffer can.
  const Client other = Take(Client::Connect());
  const Vulkan others = Take(Vulkan::Attach(other, renderer_.handles()));
  ExpectBothSidesSee(
      Take(others.ExportBuffer(Take(other.AcceptBuffer(Take(buffer.Grant()))), kUsage)));
}

TEST_F(MemoryFds, AWronglyDescribedAllocationIsRefusedAndTheWorkerServesOn) {
  const pid_t worker = WorkerPid();
  const Renderer::Array own = renderer_.CreateArray(kCount, kOpaque);
  EXPECT_THAT(vulkan_.ImportMemory(device_, own.memory, own.allocated, 31),
              FailsWith(absl::StatusCode::kInvalidArgument, "type 31"));
  EXPECT_THAT(vulkan_.ImportMemory(device_, own.memory, 0, own.memory_type),
              FailsWith(absl::StatusCode::kInvalidArgument, "empty"));
  EXPECT_THAT(vulkan_.ImportMemory("cpu:0", own.memory, own.allocated, own.memory_type),
              FailsWith(absl::StatusCode::kFailedPrecondition, "only a vulkan device"));
  EXPECT_EQ(WorkerPid(), worker);
}

// Both sides have the stand-in driver.
using StandIn = Application;
using StandInSemaphores = Application;

TEST_F(StandIn, AnAllocationSmallerThanItIsSaidToBeIsRefused) {
  const Renderer::Array own = renderer_.CreateArray(kCount, kOpaque);
  EXPECT_THAT(vulkan_.ImportMemory(device_, own.memory, 1 << 20, own.memory_type),
              FailsWith(absl::StatusCode::kOutOfRange, "not 1048576"));
  // This one fits in the file, so it is the driver that refuses it.
  EXPECT_THAT(vulkan_.ImportMemory(device_, own.memory, own.allocated + 64, own.memory_type)
                  .status()
                  .message(),
              HasSubstr("importing the fd"));
  EXPECT_EQ(Take(vulkan_.ImportMemory(device_, own.memory, own.allocated, own.memory_type)).size(),
            own.allocated);
}

TEST_F(StandIn, ReleasedMemoryStaysTheApplicationsAndIsNotGivenOutAgain) {
  const VulkanBuffer old = Take(vulkan_.CreateBuffer(device_, kBytes, kUsage));
  EXPECT_FALSE(old.in_host_memory());
  ASSERT_EQ(old.buffer().Release(), absl::OkStatus());
  const Buffer next = Take(client_.CreateBuffer(device_, kBytes));
  Draw(old.handle(), 1);
  EXPECT_THAT(Download(next), Each(0));
  EXPECT_THAT(See(old.handle()), ElementsAreArray(Frame(1)));
}

TEST_F(StandInSemaphores, OnlyAnExportableOneGoesByFd) {
  const Timeline timeline = NewTimeline();
  EXPECT_FALSE(Import(timeline).bridged());
  const VulkanSemaphore plain =
      Take(vulkan_.ImportSemaphore(renderer_.CreateTimeline(0), 0, timeline));
  EXPECT_TRUE(plain.bridged());
  Signal(plain.handle(), 2);
  EXPECT_EQ(Take(timeline.Wait(1)), 2);
}

TEST_F(StandInSemaphores, ThosePastTheWorkersLimitAreBridged) {
  const Timeline timeline = NewTimeline();
  std::vector<VulkanSemaphore> all;
  for (int i = 0; i < 65; ++i) {
    EXPECT_EQ(all.emplace_back(Take(vulkan_.ExportTimeline(timeline))).bridged(), i == 64);
  }
  ASSERT_EQ(timeline.Signal(1), absl::OkStatus());
  for (const VulkanSemaphore& out : all) EXPECT_EQ(renderer_.Wait({out.handle(), 1}), 1);
  all.erase(all.begin());
  EXPECT_FALSE(Take(vulkan_.ExportTimeline(timeline)).bridged());
}

// The application has lavapipe, and the daemon the stand-in.
using OtherDriver = Application;

TEST_F(OtherDriver, NoOpaqueFdIsUsed) {
  constexpr auto kRefused = absl::StatusCode::kFailedPrecondition;
  EXPECT_THAT(vulkan_.ExportBuffer(Take(client_.CreateBuffer(device_, kBytes)), kUsage),
              FailsWith(kRefused, "different Vulkan drivers"));
  const Renderer::Array own = renderer_.CreateArray(kCount, kOpaque);
  EXPECT_THAT(vulkan_.ImportMemory(device_, own.memory, own.allocated, own.memory_type),
              FailsWith(kRefused, "different Vulkan drivers"));
}

// The daemon's buffers are host memory.
class WithoutHostImport : public Application {
 protected:
  WithoutHostImport() : Application(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME) {}
};

TEST_F(WithoutHostImport, TheExtensionIsNamed) {
  EXPECT_THAT(vulkan_.CreateBuffer("cpu:0", kBytes, kUsage),
              FailsWith(absl::StatusCode::kFailedPrecondition, "VK_EXT_external_memory_host"));
}

// The daemon has a CUDA device on the application's card, and no Vulkan one.
using Cuda = Application;

TEST_F(Cuda, BothSidesSeeEachOthersWritesToTheCardsMemory) {
  ASSERT_THAT(device_, testing::StartsWith("cuda:"));
  ExpectBothSidesSee(
      Take(vulkan_.ExportBuffer(Take(client_.CreateBuffer(device_, kBytes)), kUsage)));
}

// Each needs a daemon of its own.
using Death = Application;

TEST_F(Death, SemaphoresOutliveTheWorker) {
  const Timeline first = NewTimeline();
  const Timeline second = NewTimeline();
  const VulkanSemaphore in = Import(first);
  const VulkanSemaphore out = Take(vulkan_.ExportTimeline(second));
  const Timeline doomed = NewTimeline();
  const VulkanSemaphore lost = Take(vulkan_.ExportTimeline(doomed));
  const Queue queue = Take(client_.CreateQueue(device_));
  ASSERT_EQ(queue.Submit({}).Wait(), absl::OkStatus());
  queue.Submit({.waits = {{first, 9}}, .signals = {{doomed, 1}}});
  Take(client_.CreateQueue("cpu:0")).Submit({.waits = {{first, 1}}, .signals = {{second, 1}}});
  ASSERT_EQ(kill(WorkerPid(), SIGKILL), 0);
  EXPECT_EQ(renderer_.Wait({lost.handle(), 1}), kFailed);
  Signal(in.handle(), 1);
  EXPECT_EQ(renderer_.Wait({out.handle(), 1}), 1);
  EXPECT_TRUE(in.bridged() && out.bridged());
}

TEST_F(Death, WaitsAreReleasedWhenTheDaemonDies) {
  const Timeline timeline = NewTimeline();
  const VulkanSemaphore in = Import(timeline);
  const VulkanSemaphore out = Take(vulkan_.ExportTimeline(timeline));
  const char* daemon = std::getenv("DAEMON_PID");
  ASSERT_NE(daemon, nullptr);
  ASSERT_EQ(kill(std::stoi(daemon), SIGKILL), 0);
  EXPECT_EQ(renderer_.Wait({out.handle(), 1}), kFailed);
  EXPECT_EQ(timeline.Wait(1).status().code(), absl::StatusCode::kUnavailable);
}

}  // namespace
}  // namespace shunter::client
