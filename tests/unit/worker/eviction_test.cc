#include <map>
#include <random>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "server/module/writer.h"
#include "server/worker/executor.h"
#include "tests/support/copier.h"
#include "tests/support/fake/device.h"

namespace shunter::worker {
namespace {

// Three modules fit on the fake. Each copies the end of its weight, which is full of its key.
class EvictionTest : public testing::TestWithParam<hal::Capabilities> {
 protected:
  static constexpr uint64_t kWeightBytes = fake::Device::kMemoryBytes * 3 / 10;
  static constexpr uint64_t kStagingBytes = 16 << 10;
  static constexpr int kModules = 10;

  void SetUp() override {
    fd_ = CreateSharedMemory("test", kStagingBytes).value();
    staging_ = Mapping::Shared(fd_.get(), kStagingBytes, Mapping::Access::kReadWrite).value();
    ASSERT_OK(Do(absl::StrCat("create_buffer { handle: 1 size: ", kStagingBytes,
                              " imported: HOST staging: true }")));
    for (int key = 1; key <= kModules; ++key) ASSERT_OK(Await(Load(key)));
  }

  uint64_t Load(int key) {
    auto manifest = test::Parse<module::v1::Manifest>(absl::StrCat(
        "name: 'm", key, "' weights { name: 'weight' data { file: 'weight' } }",
        "entry_points { name: 'forward' outputs { name: 'y' type: U8 shape: '1' }",
        "programs { targets: 'cpu' commands { copy { from { buffer: 'weight' size: '1' offset: '",
        kWeightBytes - 1, "' } to { buffer: 'y' } } } } }"));
    const std::string weight(kWeightBytes, static_cast<char>(key));
    fd_ = UniqueFd(memfd_create("module", MFD_CLOEXEC));
    EXPECT_OK(
        module::WriteModule(manifest, {{"weight", std::as_bytes(std::span(weight))}}, fd_.get()));
    return Send(absl::StrCat("load_module { key: ", key, " }"));
  }

  uint64_t Send(const std::string& text) {
    auto request = test::Parse<internal::Request>(text);
    request.set_id(++last_id_);
    executor_.Handle(std::move(request), now_);
    return last_id_;
  }

  // Its output goes to a place of its own.
  uint64_t Call(int key, const std::string& terms = "") {
    keys_[last_id_ + 1] = key;
    return Send(absl::StrCat("submit { module: ", key, " submission { ", terms,
                             " call { outputs { name: 'y' buffer: 1 offset: ", 16 * (last_id_ + 1),
                             " } } } }"));
  }

  // Time stands still while the executor waits for its threads, or it could pass any limit.
  void Turn() {
    if (!stuck_) {
      for (const hal::Ticket ticket : device_.Runnable()) device_.End(ticket);
    }
    if (executor_.Step(now_)) return;
    const Time next = executor_.next_deadline();
    if (next <= now_ + std::chrono::milliseconds(5)) now_ = next;
    std::this_thread::yield();
  }

  absl::Status Await(uint64_t id) {
    while (!replies_.contains(id)) Turn();
    if (keys_.contains(id) && replies_[id].ok()) {
      EXPECT_EQ(static_cast<int>(staging_.bytes()[16 * id]), keys_[id]);
    }
    return replies_[id];
  }

  absl::Status Do(const std::string& text) { return Await(Send(text)); }

  // Leaves a call of each on the device, or waiting for a lane.
  std::vector<uint64_t> Occupy(std::initializer_list<int> keys) {
    for (const int key : keys) EXPECT_OK(Await(Call(key)));
    stuck_ = true;
    std::vector<uint64_t> calls;
    for (const int key : keys) calls.push_back(Call(key));
    return calls;
  }

  fake::Device device_{GetParam()};
  UniqueFd fd_;
  Mapping staging_;
  Time now_;
  bool stuck_ = false;
  uint64_t last_id_ = 0;
  std::map<uint64_t, int> keys_;
  std::map<uint64_t, absl::Status> replies_;
  Executor executor_{
      device_,
      {.reply = [this](uint64_t id, const auto& status, auto*) { replies_[id] = status; },
       .take_fd = [this] { return std::move(fd_); },
       .wake = [] {}},
      {}};
};

INSTANTIATE_TEST_SUITE_P(Devices, EvictionTest, testing::Values(fake::kChaining, fake::kPlain));

TEST_P(EvictionTest, CallsFarBackInAQueueBringNoModuleIn) {
  const int loaded = device_.weights_loaded;
  std::vector<uint64_t> calls;
  for (int key = 1; key <= 6; ++key) calls.push_back(Call(key, "queue: 1"));
  for (const uint64_t call : calls) EXPECT_OK(Await(call));
  EXPECT_EQ(device_.weights_loaded, loaded + 6);
}

TEST_P(EvictionTest, ALoadWaitsForBusyModules) {
  std::vector<uint64_t> calls = Occupy({1, 2, 3});
  const uint64_t waiting = Call(4);
  for (const Time until = now_ + Relief::kLongestWait / 2; now_ < until;) {
    now_ += std::chrono::milliseconds(100);
    Turn();
  }
  EXPECT_FALSE(replies_.contains(waiting));
  stuck_ = false;
  calls.insert(calls.end(), {waiting, Call(1), Call(2), Call(3)});
  for (const uint64_t call : calls) EXPECT_OK(Await(call));
}

TEST_P(EvictionTest, ALoadGivesUpOnWorkThatNeverEndsAndItsModulesOpenAgain) {
  std::vector<uint64_t> calls = Occupy({1, 2, 3});
  const uint64_t waiting = Call(4);
  for (; !replies_.contains(waiting); now_ += std::chrono::milliseconds(1)) Turn();
  EXPECT_TRUE(test::Fails(Await(waiting), absl::StatusCode::kResourceExhausted, "was evicted"));
  const int loaded = device_.weights_loaded;
  calls.insert(calls.end(), {Call(1), Call(2), Call(3)});
  stuck_ = false;
  for (const uint64_t call : calls) EXPECT_OK(Await(call));
  EXPECT_EQ(device_.weights_loaded, loaded);
}

TEST_P(EvictionTest, RandomCallsAndCancellationsAllEndAndLeaveNothing) {
  std::mt19937 random(1);
  std::vector<uint64_t> calls;
  std::set<uint64_t> cancelled;
  for (int step = 0; step < 400; ++step) {
    calls.push_back(Call(1 + random() % kModules, absl::StrCat("queue: ", random() % 6)));
    if (random() % 8 == 0) {
      const uint64_t call = calls[calls.size() - 1 - random() % std::min<size_t>(calls.size(), 9)];
      cancelled.insert(call);
      Send(absl::StrCat("cancel: ", call));
    }
    for (uint32_t turns = random() % 20; turns > 0; --turns) Turn();
  }
  for (int key = 1; key <= kModules; ++key) Send(absl::StrCat("unload_module: ", key));
  Send("release_buffer: 1");
  for (const uint64_t call : calls) {
    const absl::Status status = Await(call);
    EXPECT_TRUE(status.ok() || (absl::IsCancelled(status) && cancelled.contains(call))) << status;
  }
  while (device_.bytes_allocated > 0) Turn();
}

}  // namespace
}  // namespace shunter::worker
