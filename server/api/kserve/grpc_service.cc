#include "server/api/kserve/grpc_service.h"

#include "inference/grpc_service.grpc.pb.h"
#include "server/api/kserve/infer_call.h"
#include "server/api/kserve/infer_stream.h"
#include "server/api/reactors.h"

namespace shunter::api::kserve {
namespace {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;

class GrpcService final : public inference::GRPCInferenceService::CallbackService {
 public:
  explicit GrpcService(const Gate& gate) : gate_(gate) {}

  Unary* ModelInfer(Context* context, const inference::ModelInferRequest* request,
                    inference::ModelInferResponse* response) override {
    return Guard(gate_, *context, "ModelInfer", Need::kInvoke, [&](CallRecord call) -> Unary* {
      auto infer = std::make_shared<InferCall>(*call.caller.endpoint, *request, *response,
                                               DeadlineOf(*context));
      if (const auto outcome = infer->Start()) return Answer(context, call, *outcome);
      if (infer->cheap()) {
        // gRPC ends its own reactor without a hop to another thread, but that one cannot cancel.
        Unary* reactor = context->DefaultReactor();
        infer->Then(
            [call, reactor](const absl::Status& status) { reactor->Finish(call.End(status)); });
        return reactor;
      }
      auto* reactor = MakeReactor<UnaryReactor>(call);
      reactor->on_cancel = [infer] { infer->Cancel(); };
      infer->Then([reactor](const absl::Status& status) { reactor->End(status); });
      return reactor;
    });
  }

  InferStreamReactor* ModelStreamInfer(Context* context) override {
    return Guard(gate_, *context, "ModelStreamInfer", Need::kInvoke,
                 [&](CallRecord call) { return StartInferStream(call, DeadlineOf(*context)); });
  }

  Unary* RepositoryModelLoad(Context* context, const inference::RepositoryModelLoadRequest* request,
                             inference::RepositoryModelLoadResponse* /*response*/) override {
    return Later(context, "RepositoryModelLoad", Need::kLoad, &Endpoint::Load, *request);
  }

  Unary* RepositoryModelUnload(Context* context,
                               const inference::RepositoryModelUnloadRequest* request,
                               inference::RepositoryModelUnloadResponse* /*response*/) override {
    return Later(context, "RepositoryModelUnload", Need::kLoad, &Endpoint::Unload, *request);
  }

  Unary* ServerLive(Context* context, const inference::ServerLiveRequest* request,
                    inference::ServerLiveResponse* response) override {
    return Now(context, "ServerLive", Need::kNothing, *request, *response);
  }

  Unary* ServerReady(Context* context, const inference::ServerReadyRequest* request,
                     inference::ServerReadyResponse* response) override {
    return Now(context, "ServerReady", Need::kNothing, *request, *response);
  }

  Unary* ServerMetadata(Context* context, const inference::ServerMetadataRequest* request,
                        inference::ServerMetadataResponse* response) override {
    return Now(context, "ServerMetadata", Need::kAnyRole, *request, *response);
  }

  Unary* ModelReady(Context* context, const inference::ModelReadyRequest* request,
                    inference::ModelReadyResponse* response) override {
    return Now(context, "ModelReady", Need::kAnyRole, *request, *response);
  }

  Unary* ModelMetadata(Context* context, const inference::ModelMetadataRequest* request,
                       inference::ModelMetadataResponse* response) override {
    return Now(context, "ModelMetadata", Need::kAnyRole, *request, *response);
  }

  Unary* ModelConfig(Context* context, const inference::ModelConfigRequest* request,
                     inference::ModelConfigResponse* response) override {
    return Now(context, "ModelConfig", Need::kAnyRole, *request, *response);
  }

  Unary* ModelStatistics(Context* context, const inference::ModelStatisticsRequest* request,
                         inference::ModelStatisticsResponse* response) override {
    return Now(context, "ModelStatistics", Need::kAnyRole, *request, *response);
  }

  Unary* RepositoryIndex(Context* context, const inference::RepositoryIndexRequest* request,
                         inference::RepositoryIndexResponse* response) override {
    return Now(context, "RepositoryIndex", Need::kAnyRole, *request, *response);
  }

  Unary* SystemSharedMemoryStatus(Context* context,
                                  const inference::SystemSharedMemoryStatusRequest* request,
                                  inference::SystemSharedMemoryStatusResponse* response) override {
    return Now(context, "SystemSharedMemoryStatus", Need::kInvoke, *request, *response);
  }

  Unary* SystemSharedMemoryRegister(
      Context* context, const inference::SystemSharedMemoryRegisterRequest* request,
      inference::SystemSharedMemoryRegisterResponse* response) override {
    return Now(context, "SystemSharedMemoryRegister", Need::kInvoke, *request, *response);
  }

  Unary* SystemSharedMemoryUnregister(
      Context* context, const inference::SystemSharedMemoryUnregisterRequest* request,
      inference::SystemSharedMemoryUnregisterResponse* response) override {
    return Now(context, "SystemSharedMemoryUnregister", Need::kInvoke, *request, *response);
  }

  Unary* CudaSharedMemoryStatus(Context* context,
                                const inference::CudaSharedMemoryStatusRequest* request,
                                inference::CudaSharedMemoryStatusResponse* response) override {
    return Now(context, "CudaSharedMemoryStatus", Need::kInvoke, *request, *response);
  }

  Unary* CudaSharedMemoryRegister(
      Context* context, const inference::CudaSharedMemoryRegisterRequest* request,
      inference::CudaSharedMemoryRegisterResponse* /*response*/) override {
    return Later(context, "CudaSharedMemoryRegister", Need::kInvoke, &Endpoint::Register, *request);
  }

  Unary* CudaSharedMemoryUnregister(
      Context* context, const inference::CudaSharedMemoryUnregisterRequest* request,
      inference::CudaSharedMemoryUnregisterResponse* response) override {
    return Now(context, "CudaSharedMemoryUnregister", Need::kInvoke, *request, *response);
  }

  Unary* TraceSetting(Context* context, const inference::TraceSettingRequest* request,
                      inference::TraceSettingResponse* response) override {
    return Now(context, "TraceSetting", Need::kAdmin, *request, *response);
  }

  Unary* LogSettings(Context* context, const inference::LogSettingsRequest* request,
                     inference::LogSettingsResponse* response) override {
    return Now(context, "LogSettings", Need::kAdmin, *request, *response);
  }

 private:
  template <typename Request, typename Response>
  Unary* Now(Context* context, const char* method, Need need, const Request& request,
             Response& response) {
    return Guard(gate_, *context, method, need, [&](CallRecord call) {
      return Answer(context, call, call.caller.endpoint->Answer(request, response));
    });
  }

  template <typename Start, typename Request>
  Unary* Later(Context* context, const char* method, Need need, Start start,
               const Request& request) {
    return Guard(gate_, *context, method, need, [&](CallRecord call) -> Unary* {
      auto* reactor = MakeReactor<UnaryReactor>(call);
      (call.caller.endpoint->*start)(
          request, [reactor](const absl::Status& status) { reactor->End(status); });
      return reactor;
    });
  }

  const Gate& gate_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeGrpcService(const Gate& gate) {
  return std::make_unique<GrpcService>(gate);
}

}  // namespace shunter::api::kserve
