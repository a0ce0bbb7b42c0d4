#include "server/control/worker.h"

#include "proto/ipc/status_message.h"
#include "tests/support/status_matchers.h"

namespace shunter::control {
namespace {

using test::Fails;

TEST(Worker, UnansweredCallsGetTheCauseThatItGaveBeforeExiting) {
  const UniqueFd memory = ipc::Channel::CreateMemory().value();
  ipc::Channel process = ipc::Channel::Open(memory.get(), ipc::Channel::Side::kWorker).value();
  Worker worker("cuda:0", ipc::Channel::Open(memory.get(), ipc::Channel::Side::kCaller).value(),
                {});
  internal::Request request;
  request.set_id(worker.NewId());
  absl::Status outcome;
  ASSERT_OK(worker.Call(request, [&](const absl::Status& status) { outcome = status; }));

  internal::Reply last;
  ipc::ToMessage(absl::InternalError("a kernel failed"), *last.mutable_status());
  process.Send(last.SerializeAsString());
  worker.Close(absl::UnavailableError("it exited"));
  EXPECT_TRUE(Fails(outcome, absl::StatusCode::kInternal, "a kernel failed"));
  EXPECT_TRUE(Fails(worker.health(), absl::StatusCode::kUnavailable, "it exited"));
}

}  // namespace
}  // namespace shunter::control
