#include <future>

#include "tests/support/rings/rig.h"
#include "tests/support/status_matchers.h"

namespace shunter::test {
namespace {

TEST(Endpoint, LostDeviceLeavesItsWorkForTheFrontToFailWithTheCause) {
  RingsRig rig(fake::kChaining);
  ipc::Channel& channel = rig.Attach(1).channel;
  channel.Send(RecordOf("id: 1 signals { timeline: 16 value: 1 } fill { buffer: 16 size: 1 }"));
  while (rig.device().Runnable().empty()) rig.Turn();
  rig.device().Lose(absl::InternalError("a kernel failed"));

  auto stopped = std::async(std::launch::async, [&] { return rig.endpoint().Run(); });
  while (stopped.wait_for(Duration(0)) != std::future_status::ready) rig.Answer();
  EXPECT_TRUE(Fails(stopped.get(), absl::StatusCode::kInternal));
  EXPECT_FALSE(TakeCompletion(channel).has_value());
  rig.Answer();
  EXPECT_TRUE(Fails(rig.AwaitReply(0), absl::StatusCode::kInternal, "a kernel failed"));
}

TEST(Endpoint, RepliesWaitForRoomForTheirFds) {
  RingsRig rig(fake::kPlain);
  std::vector<uint64_t> ids;
  for (int handle = 1; handle <= 600; ++handle) {
    ids.push_back(rig.Request("create_buffer { size: 1 handle: " + std::to_string(handle) + " }"));
  }
  // The front reads nothing until every buffer has been made.
  while (rig.device().bytes_allocated < ids.size()) ASSERT_OK(rig.endpoint().Turn(Clock::now()));
  for (const uint64_t id : ids) EXPECT_OK(rig.AwaitReply(id));
}

}  // namespace
}  // namespace shunter::test
