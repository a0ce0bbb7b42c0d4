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

class NativeService final : public v1::Shunter::CallbackService {
 public:
  NativeService(control::Daemon& daemon, std::string local_socket)
      : daemon_(daemon), local_socket_(std::move(local_socket)) {}

  Unary* ListDevices(Context* context, const v1::ListDevicesRequest* /*request*/,
                     v1::ListDevicesResponse* response) override {
    *response = daemon_.supervisor().Describe();
    response->set_version(SHUNTER_VERSION);
    return Answer(context, "ListDevices", absl::OkStatus());
  }

  Unary* Invoke(Context* context, const v1::InvokeRequest* request,
                v1::InvokeResponse* response) override {
    auto invocation =
        std::make_shared<control::Invocation>(daemon_.services(), *request, *response);
    if (const auto outcome = invocation->Start()) return Answer(context, "Invoke", *outcome);
    UnaryReactor* reactor = Defer("Invoke");
    reactor->on_cancel = [invocation] { invocation->Cancel(); };
    invocation->Then([reactor](const absl::Status& status) { reactor->End(status); });
    return reactor;
  }

  Unary* Resolve(Context* context, const v1::InvokeRequest* request,
                 v1::InvokeResponse* response) override {
    return Answer(context, "Resolve",
                  control::Invocation(daemon_.services(), *request, *response).Resolve());
  }

  grpc::ServerReadReactor<v1::LoadModuleRequest>* LoadModule(Context* /*context*/,
                                                             v1::Module* response) override {
    return api::LoadModule({daemon_, "LoadModule"}, *response);
  }

  Unary* GetModule(Context* context, const v1::GetModuleRequest* request,
                   v1::Module* response) override {
    const auto described = daemon_.services().catalog.Describe(request->module());
    if (described.ok()) *response = *described;
    return Answer(context, "GetModule", described.status());
  }

  Unary* ListModules(Context* context, const v1::ListModulesRequest* /*request*/,
                     v1::ListModulesResponse* response) override {
    for (v1::Module& module : daemon_.services().catalog.List()) {
      *response->add_modules() = std::move(module);
    }
    return Answer(context, "ListModules", absl::OkStatus());
  }

  Unary* UnloadModule(Context* /*context*/, const v1::UnloadModuleRequest* request,
                      v1::UnloadModuleResponse* /*response*/) override {
    UnaryReactor* reactor = Defer("UnloadModule");
    const auto done = [reactor](const absl::Status& status) { reactor->End(status); };
    const auto session = daemon_.FindSession(request->session());
    if (!session.ok() || !(*session)->DropHold(request->module(), done)) {
      daemon_.services().catalog.RemoveName(request->module(), done);
    }
    return reactor;
  }

  grpc::ServerWriteReactor<v1::SessionEvent>* OpenSession(
      Context* /*context*/, const v1::OpenSessionRequest* request) override {
    return api::OpenSession({daemon_, "OpenSession"}, *request, local_socket_);
  }

  Unary* CreateBuffer(Context* context, const v1::CreateBufferRequest* request,
                      v1::Handle* response) override {
    const auto session = daemon_.FindSession(request->session());
    if (!session.ok()) return Answer(context, "CreateBuffer", session.status());
    UnaryReactor* reactor = Defer("CreateBuffer");
    (*session)->CreateBuffer(
        request->device(), {.size = request->size(), .pooled = request->pooled()},
        [=](const auto& created) { reactor->End(SetHandle(created, response)); });
    return reactor;
  }

  grpc::ServerReadReactor<v1::UploadRequest>* Upload(Context* /*context*/,
                                                     v1::UploadResponse* response) override {
    return api::Upload({daemon_, "Upload"}, *response);
  }

  grpc::ServerWriteReactor<v1::DownloadResponse>* Download(
      Context* /*context*/, const v1::DownloadRequest* request) override {
    return api::Download({daemon_, "Download"}, *request);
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
    const auto session = daemon_.FindSession(request->session());
    const auto timeline =
        session.ok() ? (*session)->FindTimeline(request->timeline()) : session.status();
    if (!timeline.ok()) return Answer(context, "WaitTimeline", timeline.status());
    UnaryReactor* reactor = Defer("WaitTimeline");
    const uint64_t wait = (*timeline)->Wait(request->value(), [=](const auto& reached) {
      if (reached.ok()) response->set_value(*reached);
      reactor->End(reached.status());
    });
    reactor->on_cancel = [timeline = *timeline, wait] { timeline->CancelWait(wait); };
    return reactor;
  }

  Unary* CreateQueue(Context* context, const v1::CreateQueueRequest* request,
                     v1::Handle* response) override {
    return InSession(context, "CreateQueue", request->session(), [&](control::Session& session) {
      return SetHandle(
          session.CreateQueue(request->device(), request->priority(), request->debug()), response);
    });
  }

  grpc::ServerBidiReactor<v1::SubmitRequest, v1::SubmitResponse>* Submit(
      Context* /*context*/) override {
    return api::Submit({daemon_, "Submit"});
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
    return InSession(context, "Accept", request->session(), [&](auto& session) -> absl::Status {
      const bool buffer = request->kind() == v1::AcceptRequest::BUFFER;
      if (!buffer && request->kind() != v1::AcceptRequest::TIMELINE) {
        return absl::InvalidArgumentError("the kind must be BUFFER or TIMELINE");
      }
      const auto kind = buffer ? control::HandleKind::kBuffer : control::HandleKind::kTimeline;
      ASSIGN_OR_RETURN(const auto granter, daemon_.FindGranter(request->token()));
      ASSIGN_OR_RETURN(*response, session.Accept(*granter, request->token(), kind));
      return absl::OkStatus();
    });
  }

  Unary* Release(Context* context, const v1::ReleaseRequest* request,
                 v1::ReleaseResponse* /*response*/) override {
    return InSession(context, "Release", request->session(),
                     [&](control::Session& session) { return session.Release(request->handle()); });
  }

  Unary* ExplainWait(Context* context, const v1::WaitTimelineRequest* request,
                     v1::ExplainWaitResponse* response) override {
    const auto session = daemon_.FindSession(request->session());
    const auto timeline =
        session.ok() ? (*session)->FindTimeline(request->timeline()) : session.status();
    if (!timeline.ok()) return Answer(context, "ExplainWait", timeline.status());
    UnaryReactor* reactor = Defer("ExplainWait");
    daemon_.services().stalls.Explain(*session, *timeline, request->value(), [=](std::string text) {
      response->set_explanation(std::move(text));
      reactor->End(absl::OkStatus());
    });
    return reactor;
  }

  grpc::ServerWriteReactor<v1::TraceResponse>* Trace(Context* /*context*/,
                                                     const v1::TraceRequest* request) override {
    return api::Trace({daemon_, "Trace"}, *request);
  }

 private:
  Unary* Answer(Context* context, const char* method, const absl::Status& status) {
    Unary* reactor = context->DefaultReactor();
    reactor->Finish(CallRecord{daemon_, method}.End(status));
    return reactor;
  }

  UnaryReactor* Defer(const char* method) {
    return MakeReactor<UnaryReactor>(CallRecord{daemon_, method});
  }

  template <typename Action>
  Unary* InSession(Context* context, const char* method, const std::string& token, Action action) {
    const auto session = daemon_.FindSession(token);
    return Answer(context, method, session.ok() ? action(**session) : session.status());
  }

  control::Daemon& daemon_;
  const std::string local_socket_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeNativeService(control::Daemon& daemon,
                                                 const std::string& local_socket) {
  return std::make_unique<NativeService>(daemon, local_socket);
}

}  // namespace shunter::api
