// Batches of a compiled entry point, on a device like a GPU and on one like a CPU.
#include <sys/mman.h>

#include <map>
#include <thread>

#include "absl/strings/str_cat.h"
#include "server/worker/executor.h"
#include "tests/support/copier.h"
#include "tests/support/fake/device.h"

namespace shunter::worker {
namespace {

using test::Fails;

// Module 1 copies the rows of x: u8[n,2] to y, up to 6 at a time. Buffer 1 is staging.
class BatchTest : public testing::TestWithParam<hal::Capabilities> {
 protected:
  static constexpr uint64_t kSize = 4096;
  static constexpr uint64_t kOutputs = kSize / 2;

  void SetUp() override {
    fd_ = UniqueFd(memfd_create("rows", MFD_CLOEXEC));
    ASSERT_OK(module::WriteModule(test::Parse<module::v1::Manifest>(R"(
        name: "rows"
        entry_points {
          name: "forward"
          dimensions { name: "n" min: 1 max: 6 }
          inputs { name: "x" type: U8 shape: ["n", "2"] }
          outputs { name: "y" type: U8 shape: ["n", "2"] }
          programs { targets: "cpu" commands { copy { from { buffer: "x" } to { buffer: "y" } } } }
        })"),
                                  {}, fd_.get()));
    ASSERT_OK(Await(Send("load_module { key: 1 policy { instances: 1 max_rows: 6 } }")));
    fd_ = CreateSharedMemory("test", kSize).value();
    staging_ = Mapping::Shared(fd_.get(), kSize, Mapping::Access::kReadWrite).value();
    ASSERT_OK(Await(Send("create_buffer { handle: 1 size: 4096 imported: HOST staging: true }")));
    // Batches form only once their buckets have been made in the background.
    for (const char* rows : {"ab", "abcd"}) ASSERT_OK(Await(Call(rows)));
    while (Burst({"ab", "cd", "ef", "gh", "ij", "kl"}).back().rows() < 6) {
    }
  }

  uint64_t Send(const std::string& text) {
    auto request = test::Parse<internal::Request>(text);
    request.set_id(++last_id_);
    executor_.Handle(std::move(request), Time());
    return last_id_;
  }

  static uint64_t OffsetOf(uint64_t id) { return id * 16 % kOutputs; }
  char* staged() const { return reinterpret_cast<char*>(staging_.bytes().data()); }

  uint64_t Call(const std::string& rows) {
    const uint64_t offset = OffsetOf(last_id_ + 1);
    rows.copy(staged() + offset, rows.size());
    return Send(absl::StrCat(
        "submit { module: 1 invoke {} submission { call { inputs { name: 'x' type: U8 shape: [",
        rows.size() / 2, ", 2] buffer: 1 offset: ", offset,
        "} outputs { name: 'y' buffer: 1 offset: ", kOutputs + offset, "} } } }"));
  }

  std::string OutputOf(uint64_t id, size_t size) const {
    return {staged() + kOutputs + OffsetOf(id), size};
  }

  absl::Status Await(uint64_t id) {
    while (!replies_.contains(id)) {
      for (const hal::Ticket ticket : device_.Runnable()) device_.End(ticket);
      if (!executor_.Step(Time())) std::this_thread::yield();
    }
    return replies_[id];
  }

  // Submits them all before the device gets any, and checks their outputs.
  std::vector<internal::Execution> Burst(const std::vector<std::string>& calls) {
    uint64_t id = last_id_;
    for (const std::string& rows : calls) Call(rows);
    std::vector<internal::Execution> executions;
    for (const std::string& rows : calls) {
      EXPECT_OK(Await(++id));
      EXPECT_EQ(OutputOf(id, rows.size()), rows);
      executions.push_back(executions_[id]);
    }
    return executions;
  }

  void EndNext(const absl::Status& status) {
    executor_.Step(Time());
    device_.End(device_.Runnable().at(0), status);
    executor_.Step(Time());
  }

  fake::Device device_{GetParam()};
  UniqueFd fd_;
  Mapping staging_;
  uint64_t last_id_ = 0;
  std::map<uint64_t, absl::Status> replies_;
  std::map<uint64_t, internal::Execution> executions_;
  Executor executor_{
      device_,
      {.reply = [this](uint64_t id, const auto& status, auto*) { replies_[id] = status; },
       .executed =
           [this](uint64_t id, internal::Execution execution, UniqueFd) {
             replies_[id] = absl::OkStatus();
             executions_[id] = std::move(execution);
           },
       .take_fd = [this] { return std::move(fd_); },
       .wake = [] {}},
      {}};
};

INSTANTIATE_TEST_SUITE_P(Devices, BatchTest, testing::Values(fake::kChaining, fake::kPlain));

TEST_P(BatchTest, EachCallGetsItsOwnRowsAndNoProgramIsMadeForTheBatchSize) {
  const std::vector<internal::Execution> ran = Burst({"AB", "CDEF", "GHIJ"});
  for (size_t i = 0; i < ran.size(); ++i) {
    EXPECT_EQ(ran[i].rows(), 5);
    EXPECT_EQ(ran[i].joined(), i > 0);
  }
  // For 1, 2, 4 and 6 rows.
  EXPECT_LE(device_.plans_prepared, 4);
}

TEST_P(BatchTest, InvalidCallStaysOutOfTheBatch) {
  const uint64_t first = Call("AB");
  const uint64_t invalid = Call("");
  const uint64_t last = Call("CD");
  EXPECT_TRUE(Fails(Await(invalid), absl::StatusCode::kInvalidArgument, "from 1 to 6"));
  EXPECT_OK(Await(first));
  EXPECT_OK(Await(last));
  EXPECT_EQ(executions_[last].rows(), 2);
}

TEST_P(BatchTest, FailedBatchRunsAgainCallByCall) {
  if (GetParam().chains_work) GTEST_SKIP() << "such a device fails only by being lost";
  const std::array ids = {Call("AB"), Call("CD"), Call("EF")};
  const absl::Status fault = absl::AbortedError("a kernel failed");
  for (const absl::Status& status : {fault, absl::OkStatus(), fault, absl::OkStatus()})
    EndNext(status);
  EXPECT_OK(replies_.at(ids[0]));
  EXPECT_EQ(replies_.at(ids[1]), fault);
  EXPECT_EQ(OutputOf(ids[2], 2), "EF");
}

TEST_P(BatchTest, UnloadingFreesTheBuckets) {
  Send("unload_module: 1");
  Send("release_buffer: 1");
  while (device_.bytes_allocated > 0) {
    if (!executor_.Step(Time())) std::this_thread::yield();
  }
  EXPECT_FALSE(executor_.HasModule(1));
}

}  // namespace
}  // namespace shunter::worker
