// The CUDA driver's functions, and owners for its handles.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <shared_mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/cuda/shared_library.h"

#define SHUNTER_DRIVER_FUNCTIONS(X)              \
  X(cuCtxGetStreamPriorityRange)                 \
  X(cuCtxSetCurrent)                             \
  X(cuDevResourceGenerateDesc)                   \
  X(cuDevSmResourceSplitByCount)                 \
  X(cuDeviceCanAccessPeer)                       \
  X(cuDeviceGet)                                 \
  X(cuDeviceGetAttribute)                        \
  X(cuDeviceGetCount)                            \
  X(cuDeviceGetDevResource)                      \
  X(cuDeviceGetName)                             \
  X(cuDeviceGetPCIBusId)                         \
  X(cuDeviceGetUuid)                             \
  X(cuDevicePrimaryCtxRelease)                   \
  X(cuDevicePrimaryCtxRetain)                    \
  X(cuDeviceTotalMem)                            \
  X(cuDriverGetVersion)                          \
  X(cuEventCreate)                               \
  X(cuEventDestroy)                              \
  X(cuEventElapsedTime)                          \
  X(cuEventQuery)                                \
  X(cuEventRecord)                               \
  X(cuFuncGetAttribute)                          \
  X(cuFuncGetParamInfo)                          \
  X(cuFuncSetAttribute)                          \
  X(cuGetErrorName)                              \
  X(cuGetErrorString)                            \
  X(cuGraphAddNode)                              \
  X(cuGraphConditionalHandleCreate)              \
  X(cuGraphCreate)                               \
  X(cuGraphDestroy)                              \
  X(cuGraphExecDestroy)                          \
  X(cuGraphExecKernelNodeSetParams)              \
  X(cuGraphGetNodes)                             \
  X(cuGraphInstantiateWithFlags)                 \
  X(cuGraphKernelNodeGetParams)                  \
  X(cuGraphLaunch)                               \
  X(cuGraphNodeGetType)                          \
  X(cuGraphUpload)                               \
  X(cuGreenCtxCreate)                            \
  X(cuGreenCtxDestroy)                           \
  X(cuGreenCtxStreamCreate)                      \
  X(cuInit)                                      \
  X(cuIpcCloseMemHandle)                         \
  X(cuIpcOpenMemHandle)                          \
  X(cuLaunchKernelEx)                            \
  X(cuMemAddressFree)                            \
  X(cuMemAddressReserve)                         \
  X(cuMemAllocFromPoolAsync)                     \
  X(cuMemCreate)                                 \
  X(cuMemExportToShareableHandle)                \
  X(cuMemFreeAsync)                              \
  X(cuMemGetAddressRange)                        \
  X(cuMemGetAllocationGranularity)               \
  X(cuMemGetAllocationPropertiesFromHandle)      \
  X(cuMemGetInfo)                                \
  X(cuMemHostGetDevicePointer)                   \
  X(cuMemHostRegister)                           \
  X(cuMemHostUnregister)                         \
  X(cuMemImportFromShareableHandle)              \
  X(cuMemMap)                                    \
  X(cuMemPoolCreate)                             \
  X(cuMemPoolDestroy)                            \
  X(cuMemPoolSetAttribute)                       \
  X(cuMemPoolTrimTo)                             \
  X(cuMemRelease)                                \
  X(cuMemSetAccess)                              \
  X(cuMemUnmap)                                  \
  X(cuMemcpyAsync)                               \
  X(cuMemcpyHtoDAsync)                           \
  X(cuMemsetD8Async)                             \
  X(cuModuleGetFunction)                         \
  X(cuModuleLoadDataEx)                          \
  X(cuModuleUnload)                              \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
  X(cuOccupancyMaxActiveClusters)                \
  X(cuStreamBeginCapture)                        \
  X(cuStreamBeginCaptureToGraph)                 \
  X(cuStreamCreateWithPriority)                  \
  X(cuStreamDestroy)                             \
  X(cuStreamEndCapture)                          \
  X(cuStreamGetCaptureInfo)                      \
  X(cuStreamQuery)                               \
  X(cuStreamSynchronize)                         \
  X(cuStreamUpdateCaptureDependencies)           \
  X(cuStreamWaitEvent)                           \
  X(cuStreamWaitValue32)                         \
  X(cuStreamWriteValue32)                        \
  X(cuTensorMapEncodeIm2col)                     \
  X(cuTensorMapEncodeTiled)

// Calls a driver function and gives a status that names it.
#define CUDA_CALL(function, ...) \
  ::shunter::cuda::DriverStatus(::shunter::cuda::Cu().function(__VA_ARGS__), #function)

namespace shunter::cuda {

struct Driver {
  SHUNTER_DRIVER_FUNCTIONS(SHUNTER_DECLARE_FUNCTION)
};

// Opens and initialises the driver, once per process. The first call sets an environment variable,
// so it must come before other threads exist.
absl::Status LoadDriver();

// Valid once LoadDriver has succeeded.
const Driver& Cu();

// Running out of memory is RESOURCE_EXHAUSTED; other failures are INTERNAL.
absl::Status DriverStatus(CUresult result, const char* action);

template <auto Destroy>
struct DriverDeleter {
  template <typename Handle>
  void operator()(Handle handle) const {
    (Cu().*Destroy)(handle);
  }
};

using Stream = std::unique_ptr<CUstream_st, DriverDeleter<&Driver::cuStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, DriverDeleter<&Driver::cuEventDestroy>>;
using Graph = std::unique_ptr<CUgraph_st, DriverDeleter<&Driver::cuGraphDestroy>>;
using GraphExec = std::unique_ptr<CUgraphExec_st, DriverDeleter<&Driver::cuGraphExecDestroy>>;
using Module = std::unique_ptr<CUmod_st, DriverDeleter<&Driver::cuModuleUnload>>;

enum class Priority { kNormal, kHigh };

// The driver's.
absl::StatusOr<int> NumberOf(Priority priority);

absl::StatusOr<Stream> CreateStream(Priority priority = Priority::kNormal);
absl::StatusOr<Event> CreateEvent(unsigned flags = CU_EVENT_DISABLE_TIMING);

// A wait for the whole context fails while any stream is being captured, and spoils that capture.
// So a capture shares this, and code that may make such a wait holds it alone, perhaps for seconds.
std::shared_mutex& CaptureMutex();
using CapturePermit = std::shared_lock<std::shared_mutex>;

// The graph of what `launch` puts on `stream`. None of it runs.
absl::StatusOr<Graph> Capture(CUstream stream, const std::function<absl::Status()>& launch,
                              const CapturePermit& permit = CapturePermit(CaptureMutex()));

// The same, added to a graph that exists.
absl::Status CaptureInto(CUgraph graph, CUstream stream,
                         const std::function<absl::Status()>& launch);

struct CaptureState {
  CUgraph graph = nullptr;
  // What the next launch would depend on.
  std::vector<CUgraphNode> tail;
};

absl::StatusOr<CaptureState> CaptureStateOf(CUstream stream);

absl::StatusOr<GraphExec> Instantiate(CUgraph graph);
// Does now, on the idle `stream`, what the first launch would otherwise do.
absl::StatusOr<GraphExec> InstantiateAndUpload(CUgraph graph, CUstream stream);

}  // namespace shunter::cuda
