// What the gRPC reactors have in common.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "base/status.h"
#include "server/api/access/gate.h"
#include "server/control/daemon.h"

namespace shunter::api {

// One gRPC call that has been through the gate.
struct CallRecord {
  control::Daemon& daemon() const { return *caller.daemon; }

  // Only one of the caller's own tenant.
  absl::StatusOr<std::shared_ptr<control::Session>> FindSession(const std::string& token) const {
    auto session = daemon().FindSession(token);
    if (!session.ok() || (*session)->tenant() == caller.tenant) return session;
    return absl::PermissionDeniedError("the session belongs to another tenant");
  }

  // Counts the call, and gives the status to end it with.
  grpc::Status End(const absl::Status& status) const {
    daemon().services().metrics.CountRequest(method, status.code());
    if (status.ok()) return grpc::Status::OK;
    return {static_cast<grpc::StatusCode>(status.code()),
            Printable({status.message().data(), status.message().size()})};
  }

  const Caller& caller;
  const char* method;
};

// A reactor that gRPC owns from when its handler returns, and that counts its call as it ends.
template <typename Base>
class Reactor : public Base {
 public:
  explicit Reactor(CallRecord call) : call_(call) {}

  // Call it once, and touch the reactor no more: it may be gone before this returns.
  void End(const absl::Status& status) { this->Finish(call_.End(status)); }

  // Makes a stop wait until the last of the answer has been sent. UNAVAILABLE once one has begun.
  absl::Status HoldOffStop() {
    ASSIGN_OR_RETURN(ticket_, daemon().services().admission.Enter());
    return absl::OkStatus();
  }

 protected:
  const CallRecord& call() const { return call_; }
  control::Daemon& daemon() const { return call_.daemon(); }

 private:
  void OnDone() final { std::default_delete<Reactor>()(this); }

  const CallRecord call_;
  control::Admission::Ticket ticket_;
};

// gRPC reports a message that does not parse just as it does the end of the stream. Parsing clears
// the message first, so a mark left in it before the read tells the two apart.
template <typename Request>
Request* Marked(Request& request) {
  request.set_session("unread");
  return &request;
}

// After a read of a Marked request has failed.
template <typename Request>
absl::Status CheckStreamEnded(const Request& request) {
  if (request.session() == "unread") return absl::OkStatus();
  return absl::InvalidArgumentError("a message of the stream is not a valid " +
                                    request.GetTypeName());
}

template <typename T, typename... Arguments>
T* MakeReactor(Arguments&&... arguments) {
  return std::make_unique<T>(std::forward<Arguments>(arguments)...).release();
}

// How every handler starts: gives the reactor that `serve` makes of the CallRecord, or one that has
// ended with the gate's refusal.
template <typename Serve>
auto Guard(const Gate& gate, const grpc::CallbackServerContext& context, const char* method,
           Need need, Serve serve) -> std::invoke_result_t<Serve, CallRecord> {
  const absl::StatusOr<const Caller*> caller = gate.Admit(context, need, method);
  if (caller.ok()) return serve(CallRecord{**caller, method});
  using Base = std::remove_pointer_t<std::invoke_result_t<Serve, CallRecord>>;
  auto* refused = MakeReactor<Reactor<Base>>(CallRecord{gate.anybody(), method});
  refused->End(caller.status());
  return refused;
}

// Ends a unary call now.
inline grpc::ServerUnaryReactor* Answer(grpc::CallbackServerContext* context, CallRecord call,
                                        const absl::Status& status) {
  grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
  reactor->Finish(call.End(status));
  return reactor;
}

inline Time DeadlineOf(const grpc::CallbackServerContext& context) {
  if (context.deadline() == std::chrono::system_clock::time_point::max()) return kNever;
  const auto left = context.deadline() - std::chrono::system_clock::now();
  return left > std::chrono::days(365) ? kNever : Clock::now() + left;
}

// A unary call that ends later.
class UnaryReactor : public Reactor<grpc::ServerUnaryReactor> {
 public:
  using Reactor::Reactor;

  // Set before the handler returns. It should make the work end soon, which ends the call.
  std::function<void()> on_cancel;

 private:
  void OnCancel() override {
    if (on_cancel) on_cancel();
  }
};

// The native API's streaming calls.
grpc::ServerWriteReactor<v1::SessionEvent>* OpenSession(CallRecord call,
                                                        const v1::OpenSessionRequest& request,
                                                        const std::string& local_socket);
grpc::ServerBidiReactor<v1::SubmitRequest, v1::SubmitResponse>* Submit(CallRecord call);
grpc::ServerReadReactor<v1::LoadModuleRequest>* LoadModule(CallRecord call, v1::Module& response);
grpc::ServerReadReactor<v1::UploadRequest>* Upload(CallRecord call, v1::UploadResponse& response);
grpc::ServerWriteReactor<v1::DownloadResponse>* Download(CallRecord call,
                                                         const v1::DownloadRequest& request);
grpc::ServerWriteReactor<v1::TraceResponse>* Trace(CallRecord call,
                                                   const v1::TraceRequest& request);

}  // namespace shunter::api
