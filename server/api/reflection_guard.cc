#include "server/api/reflection_guard.h"

#include <google/protobuf/unknown_field_set.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/support/server_interceptor.h>

#include "base/status.h"

namespace shunter::api {
namespace {

using Hook = grpc::experimental::InterceptionHookPoints;

// The service is gRPC's own, and an interceptor cannot stop a handler. So this replaces each of its
// answers, and its status, with the refusal.
class Censor final : public grpc::experimental::Interceptor {
 public:
  Censor(const Gate& gate, const grpc::ServerContextBase& call) : gate_(gate), call_(call) {}

  void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
    const bool answer = batch->QueryInterceptionHookPoint(Hook::PRE_SEND_MESSAGE);
    const bool end = batch->QueryInterceptionHookPoint(Hook::PRE_SEND_STATUS);
    const absl::Status status = answer || end
                                    ? gate_.Admit(call_, Need::kAnyRole, "reflection").status()
                                    : absl::OkStatus();
    if (!status.ok()) {
      const grpc::Status refusal(static_cast<grpc::StatusCode>(status.code()),
                                 std::string(status.message()));
      if (answer) *batch->GetSerializedSendMessage() = Encode(refusal);
      if (end) batch->ModifySendStatus(refusal);
    }
    batch->Proceed();
  }

 private:
  // A ServerReflectionResponse that has only its error_response. Debian ships no header for it.
  static grpc::ByteBuffer Encode(const grpc::Status& refusal) {
    google::protobuf::UnknownFieldSet error;
    error.AddVarint(1, refusal.error_code());
    error.AddLengthDelimited(2, refusal.error_message());
    google::protobuf::UnknownFieldSet response;
    error.SerializeToString(response.AddLengthDelimited(7));
    std::string bytes;
    response.SerializeToString(&bytes);
    const grpc::Slice slice(bytes);
    return {&slice, 1};
  }

  const Gate& gate_;
  const grpc::ServerContextBase& call_;
};

class Censors final : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  explicit Censors(const Gate& gate) : gate_(gate) {}

  grpc::experimental::Interceptor* CreateServerInterceptor(
      grpc::experimental::ServerRpcInfo* call) override {
    if (call->method() == nullptr ||
        !std::string_view(call->method()).starts_with("/grpc.reflection.")) {
      return nullptr;
    }
    return std::make_unique<Censor>(gate_, *call->server_context()).release();
  }

 private:
  const Gate& gate_;
};

}  // namespace

void GuardReflection(grpc::ServerBuilder& builder, const Gate& gate) {
  if (gate.open()) return;
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> factories;
  factories.push_back(std::make_unique<Censors>(gate));
  builder.experimental().SetInterceptorCreators(std::move(factories));
}

}  // namespace shunter::api
