#include <future>

#include "tests/support/rings/rig.h"
#include "tests/support/status_matchers.h"

namespace shunter::test {
namespace {

TEST(Endpoint, LostDeviceFailsWorkWithItsCauseBeforeTheWorkerStops) {
  RingsRig rig(fake::kChaining);
  ipc::Channel& channel = rig.Attach(1).channel;
  // Its completion must wait for the front to hear of the signal.
  channel.Send(RecordOf("id: 1 signals { timeline: 16 value: 1 } fill { buffer: 16 size: 1 }"));
  while (rig.device().Runnable().empty()) rig.Turn();
  rig.device().Lose(absl::InternalError("a kernel failed"));

  auto stopped = std::async(std::launch::async, [&] { return rig.endpoint().Run(); });
  while (stopped.wait_for(Duration(0)) != std::future_status::ready) rig.Answer();
  EXPECT_TRUE(Fails(stopped.get(), absl::StatusCode::kInternal));
  const absl::Status completion = TakeCompletion(channel).value_or(absl::OkStatus());
  EXPECT_TRUE(Fails(completion, absl::StatusCode::kInternal, "a kernel failed"));
}

}  // namespace
}  // namespace shunter::test
