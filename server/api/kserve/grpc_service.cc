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
  explicit GrpcService(Endpoint& endpoint) : endpoint_(endpoint) {}

  Unary* ModelInfer(Context* context, const inference::ModelInferRequest* request,
                    inference::ModelInferResponse* response) override {
    auto call = std::make_shared<InferCall>(endpoint_, *request, *response);
    if (const auto outcome = call->Start()) return Answer(context, "ModelInfer", *outcome);
    if (call->cheap()) {
      // gRPC ends its own reactor without a hop to another thread, but that one cannot cancel.
      Unary* reactor = context->DefaultReactor();
      call->Then([this, reactor](const absl::Status& status) {
        reactor->Finish(CallRecord{endpoint_.daemon(), "ModelInfer"}.End(status));
      });
      return reactor;
    }
    UnaryReactor* reactor = Defer("ModelInfer");
    reactor->on_cancel = [call] { call->Cancel(); };
    call->Then([reactor](const absl::Status& status) { reactor->End(status); });
    return reactor;
  }

  InferStreamReactor* ModelStreamInfer(Context* /*context*/) override {
    return StartInferStream({endpoint_.daemon(), "ModelStreamInfer"}, endpoint_);
  }

  Unary* RepositoryModelLoad(Context* /*context*/,
                             const inference::RepositoryModelLoadRequest* request,
                             inference::RepositoryModelLoadResponse* /*response*/) override {
    UnaryReactor* reactor = Defer("RepositoryModelLoad");
    endpoint_.Load(*request, [reactor](const absl::Status& status) { reactor->End(status); });
    return reactor;
  }

  Unary* RepositoryModelUnload(Context* /*context*/,
                               const inference::RepositoryModelUnloadRequest* request,
                               inference::RepositoryModelUnloadResponse* /*response*/) override {
    UnaryReactor* reactor = Defer("RepositoryModelUnload");
    endpoint_.Unload(*request, [reactor](const absl::Status& status) { reactor->End(status); });
    return reactor;
  }

  Unary* ServerLive(Context* context, const inference::ServerLiveRequest* request,
                    inference::ServerLiveResponse* response) override {
    return Answer(context, "ServerLive", endpoint_.Answer(*request, *response));
  }

  Unary* ServerReady(Context* context, const inference::ServerReadyRequest* request,
                     inference::ServerReadyResponse* response) override {
    return Answer(context, "ServerReady", endpoint_.Answer(*request, *response));
  }

  Unary* ServerMetadata(Context* context, const inference::ServerMetadataRequest* request,
                        inference::ServerMetadataResponse* response) override {
    return Answer(context, "ServerMetadata", endpoint_.Answer(*request, *response));
  }

  Unary* ModelReady(Context* context, const inference::ModelReadyRequest* request,
                    inference::ModelReadyResponse* response) override {
    return Answer(context, "ModelReady", endpoint_.Answer(*request, *response));
  }

  Unary* ModelMetadata(Context* context, const inference::ModelMetadataRequest* request,
                       inference::ModelMetadataResponse* response) override {
    return Answer(context, "ModelMetadata", endpoint_.Answer(*request, *response));
  }

  Unary* ModelConfig(Context* context, const inference::ModelConfigRequest* request,
                     inference::ModelConfigResponse* response) override {
    return Answer(context, "ModelConfig", endpoint_.Answer(*request, *response));
  }

  Unary* ModelStatistics(Context* context, const inference::ModelStatisticsRequest* request,
                         inference::ModelStatisticsResponse* response) override {
    return Answer(context, "ModelStatistics", endpoint_.Answer(*request, *response));
  }

  Unary* RepositoryIndex(Context* context, const inference::RepositoryIndexRequest* request,
                         inference::RepositoryIndexResponse* response) override {
    return Answer(context, "RepositoryIndex", endpoint_.Answer(*request, *response));
  }

  Unary* SystemSharedMemoryStatus(Context* context,
                                  const inference::SystemSharedMemoryStatusRequest* request,
                                  inference::SystemSharedMemoryStatusResponse* response) override {
    return Answer(context, "SystemSharedMemoryStatus", endpoint_.Answer(*request, *response));
  }

  Unary* SystemSharedMemoryRegister(
      Context* context, const inference::SystemSharedMemoryRegisterRequest* request,
      inference::SystemSharedMemoryRegisterResponse* response) override {
    return Answer(context, "SystemSharedMemoryRegister", endpoint_.Answer(*request, *response));
  }

  Unary* SystemSharedMemoryUnregister(
      Context* context, const inference::SystemSharedMemoryUnregisterRequest* request,
      inference::SystemSharedMemoryUnregisterResponse* response) override {
    return Answer(context, "SystemSharedMemoryUnregister", endpoint_.Answer(*request, *response));
  }

  Unary* CudaSharedMemoryStatus(Context* context,
                                const inference::CudaSharedMemoryStatusRequest* request,
                                inference::CudaSharedMemoryStatusResponse* response) override {
    return Answer(context, "CudaSharedMemoryStatus", endpoint_.Answer(*request, *response));
  }

  Unary* CudaSharedMemoryRegister(
      Context* /*context*/, const inference::CudaSharedMemoryRegisterRequest* request,
      inference::CudaSharedMemoryRegisterResponse* /*response*/) override {
    UnaryReactor* reactor = Defer("CudaSharedMemoryRegister");
    endpoint_.Register(*request, [reactor](const absl::Status& status) { reactor->End(status); });
    return reactor;
  }

  Unary* CudaSharedMemoryUnregister(
      Context* context, const inference::CudaSharedMemoryUnregisterRequest* request,
      inference::CudaSharedMemoryUnregisterResponse* response) override {
    return Answer(context, "CudaSharedMemoryUnregister", endpoint_.Answer(*request, *response));
  }

  Unary* TraceSetting(Context* context, const inference::TraceSettingRequest* request,
                      inference::TraceSettingResponse* response) override {
    return Answer(context, "TraceSetting", endpoint_.Answer(*request, *response));
  }

  Unary* LogSettings(Context* context, const inference::LogSettingsRequest* request,
                     inference::LogSettingsResponse* response) override {
    return Answer(context, "LogSettings", endpoint_.Answer(*request, *response));
  }

 private:
  Unary* Answer(Context* context, const char* method, const absl::Status& status) {
    Unary* reactor = context->DefaultReactor();
    reactor->Finish(CallRecord{endpoint_.daemon(), method}.End(status));
    return reactor;
  }

  UnaryReactor* Defer(const char* method) {
    return MakeReactor<UnaryReactor>(CallRecord{endpoint_.daemon(), method});
  }

  Endpoint& endpoint_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeGrpcService(Endpoint& endpoint) {
  return std::make_unique<GrpcService>(endpoint);
}

}  // namespace shunter::api::kserve
