#include "server/control/client_ring.h"

#include <sys/eventfd.h>

#include "base/log/log.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"
#include "server/control/stalls.h"

namespace shunter::control {

absl::StatusOr<std::vector<UniqueFd>> ClientRing::Attach(const std::shared_ptr<Session>& session,
                                                         Services services,
                                                         std::string_view device) {
  ASSIGN_OR_RETURN(const Device* found, services.supervisor.Find(device));
  ASSIGN_OR_RETURN(const Link link, found->link());
  std::vector<UniqueFd> fds;
  ASSIGN_OR_RETURN(fds.emplace_back(), ipc::Channel::CreateMemory());
  if (!fds.emplace_back(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)).valid()) {
    return SystemError("cannot create an eventfd", errno);
  }
  ASSIGN_OR_RETURN(ipc::Channel channel,
                   ipc::Channel::Open(fds[0].get(), ipc::Channel::Side::kWorker));

  const Session::Ring ring = {link.worker, link.worker->NewId()};
  const auto self = std::make_shared<ClientRing>(session, services, ring, std::move(channel));
  RETURN_IF_ERROR(session->AddRing(ring, [&] {
    internal::Request request;
    request.set_id(ring.client);
    request.mutable_attach_client()->set_tenant(session->tenant());
    request.mutable_attach_client()->set_max_priority(
        services.admission.tenant(session->tenant()).max_priority);
    return link.worker->Call(
        request, [self](const absl::Status& cause) { self->Close(cause); },
        std::array{fds[0].get(), fds[1].get()},
        [self](internal::Reply& reply, UniqueFd) {
          if (reply.has_report()) self->Take(*reply.mutable_report());
        });
  }));
  ++link.worker->rings;
  return fds;
}

void ClientRing::Take(internal::Report& report) {
  for (const internal::Report::Signal& signal : report.signals()) Take(signal);
  for (const auto& [code, count] : report.finished()) {
    // Each code is a series of a metric, and a worker may say anything.
    const bool known = code >= 0 && code <= static_cast<int>(absl::StatusCode::kUnauthenticated);
    const auto counted = known ? static_cast<absl::StatusCode>(code) : absl::StatusCode::kUnknown;
    session_->CountFinished(ring_.worker->device(), counted, count);
  }
  CountUnfinished(report.unfinished());
  // A report does not say which of them wait.
  if (report.unfinished() > 0) services_.stalls.Stir();
  if (report.has_question()) {
    session_->Answer(ring_, *report.mutable_question(), ipc::FromMessage(report.refusal()));
    return;
  }
  internal::Request request;
  request.mutable_answer()->set_client(ring_.client);
  ring_.worker->Send(request);
}

void ClientRing::Take(const internal::Report::Signal& signal) {
  if (signal.kind() == internal::Report::Signal::REACHED) {
    const auto timeline = session_->FindTimeline(signal.timeline());
    if (timeline.ok()) (*timeline)->Reach(signal.value(), ring_.worker.get());
    return;
  }
  auto found = owed_.find(signal.timeline());
  if (signal.kind() == internal::Report::Signal::EXPECTED) {
    if (found == owed_.end()) {
      // A client that releases a timeline without a fence gives up its say in it.
      auto timeline = session_->FindTimeline(signal.timeline(), Session::Right::kSignal);
      if (!timeline.ok()) return;
      found = owed_.emplace(signal.timeline(), Owed{*std::move(timeline)}).first;
    }
    found->second.timeline->Expect();
    ++found->second.count;
  } else if (found != owed_.end()) {
    found->second.timeline->Settle(signal.value(), ipc::FromMessage(signal.outcome()),
                                   ring_.worker.get());
    if (--found->second.count == 0) owed_.erase(found);
  }
}

void ClientRing::CountUnfinished(uint64_t count) {
  ring_.worker->ring_submissions += count - std::exchange(unfinished_, count);
}

void ClientRing::Close(const absl::Status& cause) {
  for (const auto& [handle, owed] : std::exchange(owed_, {})) {
    for (size_t index = 0; index < owed.count; ++index) owed.timeline->Settle(0, cause, nullptr);
  }
  CountUnfinished(0);
  --ring_.worker->rings;
  session_->RemoveRing(ring_);
  if (absl::IsInvalidArgument(cause)) log::Debug("closed a client's ring: " + cause.ToString());
  const Flight culprit = ring_.worker->culprit();
  channel_.Close(cause, culprit.client == ring_.client ? culprit.step : 0);
}

}  // namespace shunter::control
