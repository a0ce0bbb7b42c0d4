#include "backends/cuda/cudnn_api.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "backends/cuda/cublaslt.h"
#include "backends/cuda/jit.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// Earlier releases mask attention scores differently.
constexpr size_t kOldestVersion = 91000;

absl::StatusOr<CudnnTable> OpenCudnn() {
  // cuDNN opens these two by name, and would not look in SHUNTER_CUDA_LIBRARY_PATH.
  CublasLtVersion();
  NvrtcVersion();
  // Likewise its own parts, for which LD_LIBRARY_PATH could name those of another release.
  for (const char* part :
       {"graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"}) {
    const SharedLibrary library(absl::StrCat("libcudnn_", part, ".so.9"));
  }
  SharedLibrary library("libcudnn.so.9");
  CudnnTable table;
  SHUNTER_CUDNN_FUNCTIONS(SHUNTER_FIND_FUNCTION)
  RETURN_IF_ERROR(library.status());
  if (const size_t version = table.cudnnGetVersion(); version < kOldestVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("cuDNN is at version 9.", version / 100 % 100, "; 9.10 or later is needed"));
  }
  return table;
}

}  // namespace

const absl::StatusOr<CudnnTable>& CudnnFunctions() {
  static const absl::StatusOr<CudnnTable> functions = OpenCudnn();
  return functions;
}

absl::Status CudnnStatus(cudnnStatus_t result, const char* action) {
  if (result == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  std::array<char, 256> detail = {};
  CudnnFunctions()->cudnnGetLastErrorString(detail.data(), detail.size());
  const bool unsupported = CUDNN_STATUS_CATEGORY(result) == CUDNN_STATUS_NOT_SUPPORTED;
  return {unsupported ? absl::StatusCode::kUnimplemented : absl::StatusCode::kInternal,
          absl::StrCat(action, ": ", CudnnFunctions()->cudnnGetErrorString(result), ": ",
                       Quote(detail.data()))};
}

Descriptor::State::~State() {
  if (handle != nullptr) CudnnFunctions()->cudnnBackendDestroyDescriptor(handle);
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) : state_(std::make_shared<State>()) {
  state_->status = CUDNN_CALL(cudnnBackendCreateDescriptor, type, &state_->handle);
}

Descriptor& Descriptor::SetArray(Name name, Type type, size_t count, const void* values) {
  if (status().ok()) {
    state_->status = CUDNN_CALL(cudnnBackendSetAttribute, get(), name, type, count, values);
  }
  return *this;
}

Descriptor& Descriptor::Link(Name name, std::span<const Descriptor> others) {
  std::vector<cudnnBackendDescriptor_t> handles;
  for (const Descriptor& other : others) {
    state_->status.Update(other.status());
    state_->needs.push_back(other.state_);
    handles.push_back(other.get());
  }
  return SetArray(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles.size(), handles.data());
}

Descriptor& Descriptor::Finalize() {
  if (status().ok()) state_->status = CUDNN_CALL(cudnnBackendFinalize, get());
  return *this;
}

size_t Descriptor::Read(Name name, Type type, size_t most, void* values) const {
  int64_t count = 0;
  if (!status().ok() || CudnnFunctions()->cudnnBackendGetAttribute(
                            get(), name, type, most, &count, values) != CUDNN_STATUS_SUCCESS) {
    return 0;
  }
  return std::min<size_t>(count, most);
}

std::vector<Descriptor> Descriptor::GetDescriptors(Name name, cudnnBackendDescriptorType_t type,
                                                   size_t most) const {
  std::vector<Descriptor> results;
  std::vector<cudnnBackendDescriptor_t> handles;
  for (size_t index = 0; index < most; ++index) {
    handles.push_back(results.emplace_back(type).get());
    results.back().state_->needs.push_back(state_);
  }
  const size_t count = Read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, handles.data());
  results.erase(results.begin() + count, results.end());
  return results;
}

}  // namespace shunter::cuda
