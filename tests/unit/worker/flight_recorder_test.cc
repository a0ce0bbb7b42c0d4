#include "server/worker/flight_recorder.h"

#include <gmock/gmock.h>

#include "tests/support/fake/device.h"
#include "tests/support/status_matchers.h"

namespace shunter::worker {
namespace {

class FlightRecorderTest : public testing::Test {
 protected:
  static constexpr uint64_t kSuspect = 13;

  void SetUp() override {
    internal::KeepFlightRecord request;
    request.add_suspects(kSuspect);
    request.set_probation_seconds(3600);
    ASSERT_OK(recorder_.Keep(memory_.get(), request, Clock::now()));
  }

  // It writes the buffer whose handle is `id`.
  hal::Ticket Issue(uint64_t id, uint32_t lane, uint64_t module = 1,
                    const std::vector<hal::Ticket>& waits = {}) {
    Work work;
    work.module = module;
    work.submission.mutable_call();
    work.buffers.push_back(std::make_shared<Buffer>());
    work.buffers.back()->handle = id;
    recorder_.Board(id, work);
    return recorder_.Issue(lane, waits, {});
  }

  void End(uint64_t id, hal::Ticket ticket, const absl::Status& status = {}) {
    device_.End(ticket, status);
    std::vector<hal::Completion> completions;
    recorder_.Poll(completions);
    recorder_.Finish(id);
  }

  const ipc::FlightRecord& record() const {
    return *reinterpret_cast<const ipc::FlightRecord*>(page_.bytes().data());
  }

  std::vector<uint64_t> Written() const {
    std::vector<uint64_t> handles;
    for (const auto& handle : std::span(record().written).first(record().written_used)) {
      if (handle != 0) handles.push_back(handle);
    }
    return handles;
  }

  const UniqueFd memory_ = CreateSharedMemory("flights", sizeof(ipc::FlightRecord)).value();
  const Mapping page_ =
      Mapping::Shared(memory_.get(), sizeof(ipc::FlightRecord), Mapping::Access::kRead).value();
  fake::Device device_{fake::kChaining};
  FlightRecorder recorder_{device_};
};

TEST_F(FlightRecorderTest, WorkIsTimedOnlyOnceNothingIsAheadOfIt) {
  const hal::Ticket first = Issue(1, 0);
  Issue(2, 0);
  Issue(3, 1, 1, {first});
  const auto timed = [&](size_t place) { return record().flights[place].since != 0; };
  EXPECT_TRUE(timed(0) && !timed(1) && !timed(2));
  End(1, first);
  EXPECT_TRUE(!timed(0) && timed(1) && timed(2));
}

TEST_F(FlightRecorderTest, RecordStaysAsItWasWhenTheDeviceWasLost) {
  const hal::Ticket first = Issue(1, 0);
  const hal::Ticket second = Issue(2, 1);
  End(1, first);
  EXPECT_THAT(Written(), testing::ElementsAre(2));
  device_.Lose(absl::InternalError("a kernel failed"));
  End(2, second, device_.health());
  EXPECT_THAT(Written(), testing::ElementsAre(2));
  EXPECT_EQ(record().flights[1].state, ipc::FlightRecord::Flight::kOnDevice);
}

TEST_F(FlightRecorderTest, ModuleOnProbationHasTheDeviceToItself) {
  const std::array tickets = {Issue(1, 0), Issue(2, 1, kSuspect), Issue(3, 0)};
  for (uint64_t id = 1; id <= tickets.size(); ++id) {
    ASSERT_EQ(device_.Runnable().size(), 1);
    EXPECT_EQ(device_.Runnable().front().lane, tickets[id - 1].lane);
    End(id, tickets[id - 1]);
  }
  Issue(4, 0);
  Issue(5, 1);
  EXPECT_EQ(device_.Runnable().size(), 2);
}

}  // namespace
}  // namespace shunter::worker
