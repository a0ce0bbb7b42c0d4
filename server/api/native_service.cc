#include "server/api/native_service.h"

#include "server/api/reactors.h"
#include "server/control/invocation.h"
#include "shunter/v1/shunter.grpc.pb.h"

namespace shunter::api {
namespace {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;

absl::Status SetHandle(const absl::StatusOr<uint64_t>& created, v1::Handle* response) {
  if (created.ok()) response->set_value(*created);
  return created.status();
}

absl::Status TakeGrant(const CallRecord& call, const v1::AcceptRequest& request,
                       v1::AcceptResponse& response) {
  ASSIGN_OR_RETURN(const auto session, call.FindSession(request.session()));
  const bool buffer = request.kind() == v1::AcceptRequest::BUFFER;
  if (!buffer && request.kind() != v1::AcceptRequest::TIMELINE) {
    return absl::InvalidArgumentError("the kind must be BUFFER or TIMELINE");
  }
  const auto kind = buffer ? control::HandleKind::kBuffer : control::HandleKind::kTimeline;
  ASSIGN_OR_RETURN(const auto granter, call.daemon().FindGranter(request.token()));
  ASSIGN_OR_RETURN(response, session->Accept(*granter, request.token(), kind));
  return absl::OkStatus();
}

class NativeService final : public v1::Shunter::CallbackService {
 public:
  NativeService(const Gate& gate, std::string local_socket)
      : gate_(gate), local_socket_(std::move(local_socket)) {}

  Unary* ListDevices(Context* context, const v1::ListDevicesRequest* /*request*/,
                     v1::ListDevicesResponse* response) override {
    return Guard(gate_, *context, "ListDevices", Need::kAnyRole, [&](CallRecord call) {
      *response = call.daemon().supervisor().Describe();
      response->set_version(SHUNTER_VERSION);
      return Answer(context, call, absl::OkStatus());
    });
  }

  Unary* Invoke(Context* context, const v1::InvokeRequest* request,
                v1::InvokeResponse* response) override {
    return Guard(gate_, *context, "Invoke", Need::kInvoke, [&](CallRecord call) -> Unary* {
      auto invocation = std::make_shared<control::Invocation>(
          call.daemon().services(), *request, *response, call.caller.tenant, DeadlineOf(*context));
      if (const auto outcome = invocation->Start()) return Answer(context, call, *outcome);
      auto* reactor = MakeReactor<UnaryReactor>(call);
      reactor->HoldOffStop().IgnoreError();
      reactor->on_cancel = [invocation] { invocation->Cancel(); };
      invocation->Then([reactor](const absl::Status& status) { reactor->End(status); });
      return reactor;
    });
  }

  Unary* Resolve(Context* context, const v1::InvokeRequest* request,
                 v1::InvokeResponse* response) override {
    return Guard(gate_, *context, "Resolve", Need::kInvoke, [&](CallRecord call) {
      control::Invocation invocation(call.daemon().services(), *request, *response,
                                     call.caller.tenant);
      return Answer(context, call, invocation.Resolve());
    });
  }

  grpc::ServerReadReactor<v1::LoadModuleRequest>* LoadModule(Context* context,
                                                             v1::Module* response) override {
    return Guard(gate_, *context, "LoadModule", Need::kLoad,
                 [&](CallRecord call) { return api::LoadModule(call, *response); });
  }

  Unary* GetModule(Context* context, const v1::GetModuleRequest* request,
                   v1::Module* response) override {
    return Guard(gate_, *context, "GetModule", Need::kAnyRole, [&](CallRecord call) {
      const auto described = call.daemon().services().catalog.Describe(request->module());
      if (described.ok()) *response = *described;
      return Answer(context, call, described.status());
    });
  }

  Unary* ListModules(Context* context, const v1::ListModulesRequest* /*request*/,
                     v1::ListModulesResponse* response) override {
    return Guard(gate_, *context, "ListModules", Need::kAnyRole, [&](CallRecord call) {
      for (v1::Module& module : call.daemon().services().catalog.List()) {
        *response->add_modules() = std::move(module);
      }
      return Answer(context, call, absl::OkStatus());
    });
  }

  Unary* UnloadModule(Context* context, const v1::UnloadModuleRequest* request,
                      v1::UnloadModuleResponse* /*response*/) override {
    return Guard(gate_, *context, "UnloadModule", Need::kLoad, [&](CallRecord call) -> Unary* {
      const auto session = call.FindSession(request->session());
      if (absl::IsPermissionDenied(session.status())) {
        return Answer(context, call, session.status());
      }
      auto* reactor = MakeReactor<UnaryReactor>(call);
      const auto done = [reactor](const absl::Status& status) { reactor->End(status); };
      if (!session.ok() || !(*session)->DropHold(request->module(), done)) {
        call.daemon().services().catalog.RemoveName(request->module(), done);
      }
      return reactor;
    });
  }

  grpc::ServerWriteReactor<v1::SessionEvent>* OpenSession(
      Context* context, const v1::OpenSessionRequest* request) override {
    return Guard(gate_, *context, "OpenSession", Need::kInvoke,
                 [&](CallRecord call) { return api::OpenSession(call, *request, local_socket_); });
  }

  Unary* CreateBuffer(Context* context, const v1::CreateBufferRequest* request,
                      v1::Handle* response) override {
    return Guard(gate_, *context, "CreateBuffer", Need::kInvoke, [&](CallRecord call) -> Unary* {
      const auto session = call.FindSession(request->session());
      if (!session.ok()) return Answer(context, call, session.status());
      auto* reactor = MakeReactor<UnaryReactor>(call);
      (*session)->CreateBuffer(
          request->device(), {.size = request->size(), .pooled = request->pooled()},
          [=](const auto& created) { reactor->End(SetHandle(created, response)); });
      return reactor;
    });
  }

  grpc::ServerReadReactor<v1::UploadRequest>* Upload(Context* context,
                                                     v1::UploadResponse* response) override {
    return Guard(gate_, *context, "Upload", Need::kInvoke,
                 [&](CallRecord call) { return api::Upload(call, *response); });
  }

  grpc::ServerWriteReactor<v1::DownloadResponse>* Download(
      Context* context, const v1::DownloadRequest* request) override {
    return Guard(gate_, *context, "Download", Need::kInvoke,
                 [&](CallRecord call) { return api::Download(call, *request); });
  }

  Unary* TrustBuffer(Context* context, const v1::TrustBufferRequest* request,
                     v1::TrustBufferResponse* /*response*/) override {
    return InSession(context, "TrustBuffer", request->session(),
                     [&](auto& session) -> absl::Status {
                       ASSIGN_OR_RETURN(const auto buffer, session.FindBuffer(request->buffer()));
                       buffer->Trust();
                       return absl::OkStatus();
                     });
  }

  Unary* CreateTimeline(Context* context, const v1::CreateTimelineRequest* request,
                        v1::Handle* response) override {
    return InSession(context, "CreateTimeline", request->session(), [&](control::Session& session) {
      return SetHandle(session.CreateTimeline(), response);
    });
  }

  Unary* SignalTimeline(Context* context, const v1::SignalTimelineRequest* request,
                        v1::SignalTimelineResponse* /*response*/) override {
    return InSession(
        context, "SignalTimeline", request->session(), [&](auto& session) -> absl::Status {
          ASSIGN_OR_RETURN(
              const auto timeline,
              session.FindTimeline(request->timeline(), control::Session::Right::kSignal));
          if (!request->has_failure()) return timeline->Signal(request->value());
          timeline->Fail(
              absl::AbortedError("the client failed the timeline: " + Quote(request->failure())));
          return absl::OkStatus();
        });
  }

  Unary* WaitTimeline(Context* context, const v1::WaitTimelineRequest* request,
                      v1::WaitTimelineResponse* response) override {
    return Guard(gate_, *context, "WaitTimeline", Need::kInvoke, [&](CallRecord call) -> Unary* {
      const auto session = call.FindSession(request->session());
      const auto timeline =
          session.ok() ? (*session)->FindTimeline(request->timeline()) : session.status();
      if (!timeline.ok()) return Answer(context, call, timeline.status());
      auto* reactor = MakeReactor<UnaryReactor>(call);
      const uint64_t wait = (*timeline)->Wait(request->value(), [=](const auto& reached) {
        if (reached.ok()) response->set_value(*reached);
        reactor->End(reached.status());
      });
      reactor->on_cancel = [timeline = *timeline, wait] { timeline->CancelWait(wait); };
      return reactor;
    });
  }

  Unary* CreateQueue(Context* context, const v1::CreateQueueRequest* request,
                     v1::Handle* response) override {
    return InSession(context, "CreateQueue", request->session(), [&](control::Session& session) {
      return SetHandle(session.CreateQueue(request->device(), request->priority(), request->debug(),
                                           request->deadline_microseconds()),
                       response);
    });
  }

  grpc::ServerBidiReactor<v1::SubmitRequest, v1::SubmitResponse>* Submit(
      Context* context) override {
    return Guard(gate_, *context, "Submit", Need::kInvoke, api::Submit);
  }

  Unary* Grant(Context* context, const v1::GrantRequest* request,
               v1::GrantResponse* response) override {
    return InSession(context, "Grant", request->session(), [&](auto& session) -> absl::Status {
      ASSIGN_OR_RETURN(*response->mutable_token(),
                       session.Grant(request->handle(), request->may_signal()));
      return absl::OkStatus();
    });
  }

  Unary* Accept(Context* context, const v1::AcceptRequest* request,
                v1::AcceptResponse* response) override {
    return Guard(gate_, *context, "Accept", Need::kInvoke, [&](CallRecord call) {
      return Answer(context, call, TakeGrant(call, *request, *response));
    });
  }

  Unary* Release(Context* context, const v1::ReleaseRequest* request,
                 v1::ReleaseResponse* /*response*/) override {
    return InSession(context, "Release", request->session(),
                     [&](control::Session& session) { return session.Release(request->handle()); });
  }

  Unary* ExplainWait(Context* context, const v1::WaitTimelineRequest* request,
                     v1::ExplainWaitResponse* response) override {
    return Guard(gate_, *context, "ExplainWait", Need::kInvoke, [&](CallRecord call) -> Unary* {
      const auto session = call.FindSession(request->session());
      const auto timeline =
          session.ok() ? (*session)->FindTimeline(request->timeline()) : session.status();
      if (!timeline.ok()) return Answer(context, call, timeline.status());
      auto* reactor = MakeReactor<UnaryReactor>(call);
      call.daemon().services().stalls.Explain(*session, *timeline, request->value(),
                                              [=](std::string text) {
                                                response->set_explanation(std::move(text));
                                                reactor->End(absl::OkStatus());
                                              });
      return reactor;
    });
  }

  grpc::ServerWriteReactor<v1::TraceResponse>* Trace(Context* context,
                                                     const v1::TraceRequest* request) override {
    return Guard(gate_, *context, "Trace", Need::kAdmin,
                 [&](CallRecord call) { return api::Trace(call, *request); });
  }

  Unary* GetOverview(Context* context, const v1::GetOverviewRequest* /*request*/,
                     v1::Overview* response) override {
    return Guard(gate_, *context, "GetOverview", Need::kAdmin, [&](CallRecord call) -> Unary* {
      auto* reactor = MakeReactor<UnaryReactor>(call);
      call.daemon().overview().ReadLater([=](std::string json) {
        response->set_json(std::move(json));
        reactor->End(absl::OkStatus());
      });
      return reactor;
    });
  }

 private:
  template <typename Action>
  Unary* InSession(Context* context, const char* method, const std::string& token, Action action) {
    return Guard(gate_, *context, method, Need::kInvoke, [&](CallRecord call) {
      const auto session = call.FindSession(token);
      return Answer(context, call, session.ok() ? action(**session) : session.status());
    });
  }

  const Gate& gate_;
  const std::string local_socket_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeNativeService(const Gate& gate,
                                                 const std::string& local_socket) {
  return std::make_unique<NativeService>(gate, local_socket);
}

}  // namespace shunter::api
