#include <thread>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/connection.h"
#include "clients/cpp/cuda_driver.h"
#include "clients/cpp/encoding.h"
#include "clients/cpp/notice.h"
#include "clients/cpp/stalls.h"
#include "shunter/client.h"

namespace shunter::client {
namespace {

using internal::RequestFor;
using internal::Stub;
using internal::TimelineView;

absl::StatusOr<TimelineView::Slot> SlotOf(internal::Resource& timeline, const Patience& patience) {
  ASSIGN_OR_RETURN(internal::LocalLink* const link, timeline.connection->RequireLocal());
  ASSIGN_OR_RETURN(const internal::TimedLock lock,
                   internal::LockPatiently(timeline.mutex, patience));
  // For a released one, this gives the daemon's own error.
  if (timeline.released) return link->timelines().Mirror(timeline.handle, patience);
  if (!timeline.slot) {
    ASSIGN_OR_RETURN(timeline.slot, link->timelines().Mirror(timeline.handle, patience));
  }
  return timeline.slot;
}

absl::StatusOr<uint64_t> WaitFor(internal::Resource& timeline, uint64_t value,
                                 const Patience& patience) {
  internal::Connection& connection = *timeline.connection;
  const auto slot =
      connection.local() != nullptr ? SlotOf(timeline, patience) : absl::UnimplementedError("");
  if (internal::GaveUp(slot.status())) return slot.status();
  if (slot.ok()) {
    ASSIGN_OR_RETURN(const std::optional<uint64_t> reached,
                     connection.local()->timelines().Wait(*slot, value, patience));
    if (reached) return *reached;
  }
  // The page does not say why a timeline failed.
  auto request = RequestFor<v1::WaitTimelineRequest>(timeline);
  request.set_timeline(timeline.handle);
  request.set_value(value);
  const auto response = connection.channel().Unary(
      &Stub::AsyncWaitTimeline, request,
      slot.ok() ? Patience{.interrupted = patience.interrupted} : patience);
  if (response.ok()) return response->value();
  if (!slot.ok() || !absl::IsNotFound(response.status())) return response.status();
  return absl::CancelledError(response.status().message());
}

}  // namespace

absl::Status Timeline::Signal(uint64_t value, const Patience& patience) const {
  auto request = RequestFor<v1::SignalTimelineRequest>(resource());
  request.set_timeline(resource().handle);
  request.set_value(value);
  internal::Channel& channel = resource().connection->channel();
  return channel.Unary(&Stub::AsyncSignalTimeline, request, patience).status();
}

absl::Status Timeline::Fail(const std::string& reason, const Patience& patience) const {
  RETURN_IF_ERROR(internal::CheckText({reason}));
  auto request = RequestFor<v1::SignalTimelineRequest>(resource());
  request.set_timeline(resource().handle);
  request.set_failure(reason);
  internal::Channel& channel = resource().connection->channel();
  return channel.Unary(&Stub::AsyncSignalTimeline, request, patience).status();
}

absl::StatusOr<uint64_t> Timeline::Wait(uint64_t value, const Patience& patience) const {
  const absl::StatusOr<uint64_t> reached = WaitFor(resource(), value, patience);
  if (reached.ok()) return reached;
  const absl::Status status =
      WithContext(reached.status(), absl::StrCat("waiting for timeline value ", value));
  if (!internal::Stalled(status, patience)) return status;
  const ipc::StepPoint point = {resource().handle, value};
  return Explain(status, *resource().connection, {&point, 1}, patience);
}

absl::StatusOr<Notice> Timeline::Notify(uint64_t value, const Patience& patience) const {
  RETURN_IF_ERROR(internal::CheckNotForked());
  ASSIGN_OR_RETURN(const auto event, internal::Event::Create());
  if (resource().connection->local() == nullptr) {
    std::thread([timeline = internal::Access::Of(*this), value, wanted = std::weak_ptr(event),
                 set = internal::Event::Setter(event)] {
      WaitFor(*timeline, value, {.interrupted = [&] { return wanted.expired(); }}).IgnoreError();
      set();
    }).detach();
    return internal::Access::Make<Notice>(event);
  }
  ASSIGN_OR_RETURN(const TimelineView::Slot slot, SlotOf(resource(), patience));
  resource().connection->local()->timelines().Then(slot, value, event,
                                                   internal::Event::Setter(event));
  return internal::Access::Make<Notice>(event);
}

absl::Status Timeline::WaitOn(const CudaStream& stream, uint64_t value,
                              const Patience& patience) const {
  ASSIGN_OR_RETURN(const TimelineView::Slot slot, SlotOf(resource(), patience));
  ASSIGN_OR_RETURN(const auto entered, internal::cuda::Stream::Enter(stream));
  ASSIGN_OR_RETURN(auto let_go, entered->Hold());
  const auto wanted = std::make_shared<internal::Callback>(std::move(let_go));
  resource().connection->local()->timelines().Then(slot, value, wanted, [wanted] { (*wanted)(); });
  return absl::OkStatus();
}

absl::Status Timeline::SignalFrom(const CudaStream& stream, uint64_t value,
                                  const Patience& patience) const {
  RETURN_IF_ERROR(SlotOf(resource(), patience).status());
  if (!resource().may_signal)
    return absl::PermissionDeniedError("the timeline was granted for waiting only");
  ASSIGN_OR_RETURN(const auto entered, internal::cuda::Stream::Enter(stream));
  auto deferral = resource().connection->deferrals().Add({resource().handle});
  return entered->Then([timeline = internal::Access::Of(*this), value,
                        deferral = std::move(deferral)](const absl::Status& reached) mutable {
    internal::LocalSocket& socket = timeline->connection->local()->socket();
    // So that its release cannot overtake the signal.
    timeline->settling = true;
    socket.Settle(timeline->handle, value, reached);
    deferral.reset();
  });
}

}  // namespace shunter::client
