#include "backends/cuda/driver.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

constexpr int kOldestDriver = 13000;

absl::StatusOr<Driver> FindDriverFunctions() {
  SharedLibrary library("libcuda.so.1");
  if (!library.status().ok()) {
    return absl::FailedPreconditionError("no NVIDIA driver: libcuda.so.1 cannot be opened");
  }
  Driver table;
  SHUNTER_DRIVER_FUNCTIONS(SHUNTER_FIND_FUNCTION)
  RETURN_IF_ERROR(library.status());
  return table;
}

const absl::StatusOr<Driver>& DriverFunctions() {
  static const absl::StatusOr<Driver> driver = FindDriverFunctions();
  return driver;
}

absl::Status Initialise() {
  RETURN_IF_ERROR(DriverFunctions().status());
  int version = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuDriverGetVersion, &version));
  if (version < kOldestDriver) {
    return absl::FailedPreconditionError(absl::StrCat("the NVIDIA driver supports CUDA ",
                                                      version / 1000, ".", version % 1000 / 10,
                                                      "; CUDA 13 (driver 580) or later is needed"));
  }
  // Streams that share a hardware connection wait for each other, and the default is only 8.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "16", /*overwrite=*/0);
  const absl::Status status = CUDA_CALL(cuInit, 0);
  return status.ok() ? status : absl::FailedPreconditionError(status.message());
}

}  // namespace

absl::Status LoadDriver() {
  static const absl::Status status = Initialise();
  return status;
}

const Driver& Cu() { return *DriverFunctions(); }

absl::Status DriverStatus(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* name = nullptr;
  const char* text = nullptr;
  Cu().cuGetErrorName(result, &name);
  Cu().cuGetErrorString(result, &text);
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat(action, ": ", text != nullptr ? text : "unknown error", " (",
                       name != nullptr ? name : absl::StrCat(result), ")")};
}

absl::StatusOr<int> NumberOf(Priority priority) {
  int lowest = 0;
  int highest = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuCtxGetStreamPriorityRange, &lowest, &highest));
  return priority == Priority::kHigh ? highest : lowest;
}

absl::StatusOr<Stream> CreateStream(Priority priority) {
  ASSIGN_OR_RETURN(const int number, NumberOf(priority));
  CUstream stream = nullptr;
  RETURN_IF_ERROR(CUDA_CALL(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, number));
  return Stream(stream);
}

absl::StatusOr<Event> CreateEvent(unsigned flags) {
  CUevent event = nullptr;
  RETURN_IF_ERROR(CUDA_CALL(cuEventCreate, &event, flags));
  return Event(event);
}

std::shared_mutex& CaptureMutex() {
  static std::shared_mutex mutex;
  return mutex;
}

absl::StatusOr<Graph> Capture(CUstream stream, const std::function<absl::Status()>& launch,
                              const CapturePermit& /*permit*/) {
  // The relaxed mode leaves other threads, and the libraries' lazy set-up, free to call anything.
  RETURN_IF_ERROR(CUDA_CALL(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  absl::Status status = launch();
  CUgraph captured = nullptr;
  status.Update(CUDA_CALL(cuStreamEndCapture, stream, &captured));
  Graph graph(captured);
  RETURN_IF_ERROR(status);
  return graph;
}

absl::Status CaptureInto(CUgraph graph, CUstream stream,
                         const std::function<absl::Status()>& launch) {
  const CapturePermit permit(CaptureMutex());
  RETURN_IF_ERROR(CUDA_CALL(cuStreamBeginCaptureToGraph, stream, graph, nullptr, nullptr, 0,
                            CU_STREAM_CAPTURE_MODE_RELAXED));
  absl::Status status = launch();
  status.Update(CUDA_CALL(cuStreamEndCapture, stream, &graph));
  return status;
}

absl::StatusOr<CaptureState> CaptureStateOf(CUstream stream) {
  CaptureState state;
  CUstreamCaptureStatus status = {};
  const CUgraphNode* tail = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuStreamGetCaptureInfo, stream, &status, nullptr, &state.graph, &tail,
                            &edges, &count));
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return absl::AbortedError("the capture broke off");
  state.tail.assign(tail, tail + count);
  return state;
}

absl::StatusOr<GraphExec> Instantiate(CUgraph graph) {
  CUgraphExec executable = nullptr;
  RETURN_IF_ERROR(CUDA_CALL(cuGraphInstantiateWithFlags, &executable, graph, 0));
  return GraphExec(executable);
}

absl::StatusOr<GraphExec> InstantiateAndUpload(CUgraph graph, CUstream stream) {
  ASSIGN_OR_RETURN(GraphExec executable, Instantiate(graph));
  RETURN_IF_ERROR(CUDA_CALL(cuGraphUpload, executable.get(), stream));
  RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, stream));
  return executable;
}

}  // namespace shunter::cuda
