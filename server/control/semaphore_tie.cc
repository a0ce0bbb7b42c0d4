#include "server/control/semaphore_tie.h"

#include <memory>
#include <utility>

#include "base/status.h"
#include "proto/ipc/status_message.h"

namespace shunter::control {
namespace {

// Hears from the worker, which delivers one message at a time.
struct TieListener {
  void Take(const internal::Reply& reply, UniqueFd fd) {
    if (!reply.has_report()) return;
    if (tied) {
      if (imported || fd.valid()) return std::exchange(tied, nullptr)(std::move(fd));
      return End(absl::ResourceExhaustedError("the semaphore's fd did not arrive"));
    }
    for (const internal::Report::Signal& signal : reply.report().signals()) {
      if (signal.has_outcome()) {
        timeline->Fail(ipc::FromMessage(signal.outcome()));
      } else {
        timeline->Reach(signal.value(), worker);
      }
    }
  }

  void End(const absl::Status& status) {
    const absl::Status cause =
        status.ok() ? absl::CancelledError("the worker has let the semaphore go") : status;
    if (tied) std::exchange(tied, nullptr)(WithContext(cause, worker->device()));
    lease->Fail(cause);
  }

  // It holds this.
  const Worker* worker = nullptr;
  std::shared_ptr<SharedTimeline> timeline;
  std::shared_ptr<SharedTimeline> lease;
  bool imported = false;
  std::function<void(absl::StatusOr<UniqueFd>)> tied;
};

}  // namespace

absl::Status TieSemaphore(const Session& session, const Supervisor& supervisor,
                          const local::v1::ShareSemaphore& request, const UniqueFd& fd,
                          std::function<void(absl::StatusOr<UniqueFd>)> tied) {
  using Right = Session::Right;
  ASSIGN_OR_RETURN(const Device* device, supervisor.Find(request.device()));
  ASSIGN_OR_RETURN(const Link link, device->link());
  ASSIGN_OR_RETURN(
      const auto timeline,
      session.FindTimeline(request.timeline(), fd.valid() ? Right::kSignal : Right::kWait));
  ASSIGN_OR_RETURN(const auto lease, session.FindTimeline(request.lease(), Right::kSignal));
  timeline->ShareWith(link.worker);

  internal::Request tie;
  tie.set_id(link.worker->NewId());
  tie.mutable_tie_semaphore()->set_timeline(timeline->handle());
  tie.mutable_tie_semaphore()->set_imported(fd.valid());
  *tie.mutable_tie_semaphore()->mutable_driver() = request.driver();
  const auto listener = std::make_shared<TieListener>(
      TieListener{link.worker.get(), timeline, lease, fd.valid(), std::move(tied)});
  const int number = fd.get();
  RETURN_IF_ERROR(link.worker->Call(tie, std::bind_front(&TieListener::End, listener),
                                    {&number, fd.valid() ? 1U : 0U},
                                    std::bind_front(&TieListener::Take, listener)));
  lease->Wait(1, [worker = link.worker, id = tie.id()](const absl::StatusOr<uint64_t>&) {
    internal::Request untie;
    untie.set_untie_semaphore(id);
    worker->Send(untie);
  });
  return absl::OkStatus();
}

}  // namespace shunter::control
