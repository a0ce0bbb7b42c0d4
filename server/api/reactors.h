// What the gRPC reactors have in common.
#pragma once

#include <grpcpp/support/server_callback.h>

#include <functional>
#include <memory>
#include <utility>

#include "base/status.h"
#include "server/control/daemon.h"

namespace shunter::api {

// One gRPC call, for counting.
struct CallRecord {
  // Counts the call, and gives the status to end it with.
  grpc::Status End(const absl::Status& status) const {
    daemon.services().metrics.CountRequest(method, status.code());
    if (status.ok()) return grpc::Status::OK;
    return {static_cast<grpc::StatusCode>(status.code()),
            Printable({status.message().data(), status.message().size()})};
  }

  control::Daemon& daemon;
  const char* method;
};

// A reactor that gRPC owns from when its handler returns, and that counts its call as it ends.
template <typename Base>
class Reactor : public Base {
 public:
  explicit Reactor(CallRecord call) : call_(call) {}

  // Call it once, and touch the reactor no more: it may be gone before this returns.
  void End(const absl::Status& status) { this->Finish(call_.End(status)); }

 protected:
  control::Daemon& daemon() const { return call_.daemon; }

 private:
  void OnDone() final { std::default_delete<Reactor>()(this); }

  const CallRecord call_;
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
