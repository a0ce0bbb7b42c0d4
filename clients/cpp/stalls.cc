#include "clients/cpp/stalls.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace shunter::client::internal {

absl::Status Explain(const absl::Status& status, Connection& connection,
                     std::span<const ipc::StepPoint> points, const Patience& patience) {
  const Time deadline = Clock::now() + std::chrono::seconds(1);
  v1::WaitTimelineRequest request;
  request.set_session(connection.session());
  for (const auto& [timeline, value] : points) {
    request.set_timeline(timeline);
    request.set_value(value);
    const auto response = connection.channel().Unary(
        &Stub::AsyncExplainWait, request, {deadline - Clock::now(), patience.interrupted});
    // The client may have released one timeline and not the next.
    if (!response.ok() && !absl::IsNotFound(response.status())) break;
    if (!response.ok() || response->explanation().empty()) continue;
    return {status.code(),
            absl::StrCat(status.message(), "\n",
                         absl::StripTrailingAsciiWhitespace(response->explanation()))};
  }
  return status;
}

}  // namespace shunter::client::internal
