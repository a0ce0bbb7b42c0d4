#include <cstring>
#include <map>
#include <thread>

#include "server/worker/executor.h"
#include "tests/support/copier.h"
#include "tests/support/fake/device.h"

namespace shunter::worker {
namespace {

// Each pass shifts `queue` down by a byte, until its first is 0. It also shifts a 1 into `y` if the
// second byte is set, and a 2 if not.
constexpr char kShifter[] = R"(
    name: "shifter"
    entry_points {
      name: "forward"
      inputs { name: "x" type: U8 shape: "32" }
      outputs { name: "y" type: U8 shape: "32" }
      programs {
        targets: "cpu"
        scratch { name: "queue" size: "32" }
        commands { copy { from { buffer: "x" } to { buffer: "queue" } } }
        commands {
          while {
            condition { buffer: "queue" type: U8 }
            cap: "20"
            scratch { name: "t" size: "31" }
            body { copy { from { buffer: "y" size: "31" } to { buffer: "t" } } }
            body { copy { from { buffer: "t" } to { buffer: "y" offset: "1" } } }
            body { copy { from { buffer: "queue" offset: "1" } to { buffer: "t" } } }
            body { copy { from { buffer: "t" } to { buffer: "queue" size: "31" } } }
            body {
              if {
                condition { buffer: "queue" type: U8 }
                then { fill { to { buffer: "y" size: "1" } byte: 1 } }
                else { fill { to { buffer: "y" size: "1" } byte: 2 } }
              }
            }
          }
        }
        commands { read { name: "last" from { buffer: "y" type: U8 } } }
        commands { fill { to { buffer: "y" offset: "31" size: "last > 0" } byte: 9 } }
      }
    })";

class FlowTest : public testing::Test {
 protected:
  void SetUp() override {
    fd_ = UniqueFd(memfd_create("shifter", MFD_CLOEXEC));
    ASSERT_OK(module::WriteModule(test::Parse<module::v1::Manifest>(kShifter), {}, fd_.get()));
    ASSERT_OK(Ask("load_module { key: 1 }"));
    fd_ = CreateSharedMemory("test", 512).value();
    staging_ = Mapping::Shared(fd_.get(), 512, Mapping::Access::kReadWrite).value();
    ASSERT_OK(Ask("create_buffer { handle: 1 size: 512 imported: HOST staging: true }"));
  }

  absl::Status Ask(const std::string& text) {
    auto request = test::Parse<internal::Request>(text);
    request.set_id(++last_id_);
    executor_.Handle(std::move(request), Time());
    for (steps_ = 0; !replies_.contains(last_id_);) {
      for (const hal::Ticket ticket : device_.Runnable()) {
        device_.End(ticket);
        ++steps_;
      }
      if (!executor_.Step(Time())) std::this_thread::yield();
    }
    return replies_[last_id_];
  }

  absl::StatusOr<std::string> Shift(size_t passes) {
    char* const staged = reinterpret_cast<char*>(staging_.bytes().data());
    std::memset(staged, 0, 32);
    std::memset(staged, 1, passes);
    RETURN_IF_ERROR(Ask(
        "submit { module: 1 submission { call { inputs { name: 'x' type: U8 shape: 32 buffer: 1 }"
        "outputs { name: 'y' buffer: 1 offset: 256 } } } }"));
    return std::string(staged + 256, 32);
  }

  fake::Device device_{{.compute_lanes = 2, .chains_work = true, .runs_flows = true}};
  UniqueFd fd_;
  Mapping staging_;
  uint64_t last_id_ = 0;
  int steps_ = 0;
  std::map<uint64_t, absl::Status> replies_;
  Executor executor_{
      device_,
      {.reply = [this](uint64_t id, const auto& status, auto*) { replies_[id] = status; },
       .take_fd = [this] { return std::move(fd_); },
       .wake = [] {}},
      {}};
};

TEST_F(FlowTest, TestsThatRecurMoveToTheDeviceAndGiveTheSameAnswers) {
  // On the host a pass takes three steps, and on this device one.
  for (int in_a_row = 0; in_a_row < 20; in_a_row = steps_ < 25 ? in_a_row + 1 : 0) {
    for (const size_t passes : {0, 1, 7}) {
      std::string expected = passes == 0 ? "" : "\2" + std::string(passes - 1, '\1');
      expected.resize(32);
      expected.back() = passes == 0 ? 0 : 9;
      ASSERT_EQ(Shift(passes).value(), expected);
    }
    ASSERT_TRUE(test::Fails(Shift(21), absl::StatusCode::kAborted, "cap of 20 passes"));
    ASSERT_OK(Shift(20));
  }
  EXPECT_GT(device_.flows_prepared, 0);
}

}  // namespace
}  // namespace shunter::worker
