// A CUDA driver with one card that has memory and copies it, but runs no kernels. Whatever is put
// on a stream is done at once. It accepts a launch only to list it in the file $STAND_IN_LAUNCHES.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "tests/support/stand_in/address.h"

struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
};

namespace {

using shunter::stand_in::BytesAt;
using shunter::stand_in::kOnCard;

constexpr size_t kCardBytes = size_t{4} << 30;
constexpr size_t kPageBytes = 4096;
constexpr unsigned kMultiprocessors = 132;
constexpr unsigned kPartitionUnit = 8;
constexpr int kHighestPriority = -5;

// Each is a memfd, which another process opens through /proc.
struct Allocation {
  int fd;
  size_t size;
};

std::mutex mutex;
std::map<CUdeviceptr, Allocation> allocations;

template <typename T, typename Value>
CUresult Give(T* result, Value value) {
  *result = static_cast<T>(value);
  return CUDA_SUCCESS;
}

template <typename Object>
CUresult GiveHandle(Object** handle) {
  static char anything = 0;
  return Give(handle, reinterpret_cast<Object*>(&anything));
}

// The handle is its name, as a C string.
template <typename Object>
CUresult GiveNamed(Object** handle, const char* name) {
  static std::set<std::string> names;
  const std::lock_guard lock(mutex);
  return Give(handle,
              reinterpret_cast<Object*>(const_cast<char*>(names.emplace(name).first->c_str())));
}

CUresult GiveMultiprocessors(CUdevResource* resource, unsigned count) {
  resource->type = count > 0 ? CU_DEV_RESOURCE_TYPE_SM : CU_DEV_RESOURCE_TYPE_INVALID;
  return Give(&resource->sm.smCount, count);
}

int NewFile(size_t size) {
  const int fd = memfd_create("card", MFD_CLOEXEC);
  return ftruncate(fd, static_cast<off_t>(size)) == 0 ? fd : -1;
}

CUresult Adopt(CUdeviceptr* address, int fd) {
  const size_t size = lseek(fd, 0, SEEK_END);
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (bytes == MAP_FAILED) return CUDA_ERROR_INVALID_VALUE;
  *address = reinterpret_cast<CUdeviceptr>(bytes) | kOnCard;
  const std::lock_guard lock(mutex);
  allocations[*address] = {fd, size};
  return CUDA_SUCCESS;
}

CUresult Copy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  std::memcpy(BytesAt(to), BytesAt(from), size);
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return Give(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return Give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return Give(device, ordinal); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return Give(value, 1); }
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice) { return Give(uuid, CUuuid{}); }
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return Give(size, kCardBytes); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "a stand-in for a GPU");
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return GiveHandle(context); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }

CUresult cuDeviceGetDevResource(CUdevice, CUdevResource* all, CUdevResourceType) {
  return GiveMultiprocessors(all, kMultiprocessors);
}
CUresult cuDevSmResourceSplitByCount(CUdevResource* group, unsigned*, const CUdevResource* all,
                                     CUdevResource* rest, unsigned, unsigned least) {
  const unsigned count = (least + kPartitionUnit - 1) / kPartitionUnit * kPartitionUnit;
  if (count > all->sm.smCount) return CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;
  GiveMultiprocessors(group, count);
  return GiveMultiprocessors(rest, all->sm.smCount - count);
}
CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* description, CUdevResource* part, unsigned) {
  return GiveNamed(description, (std::to_string(part->sm.smCount) + " multiprocessors").c_str());
}
CUresult cuGreenCtxCreate(CUgreenCtx* context, CUdevResourceDesc description, CUdevice, unsigned) {
  return GiveNamed(context, reinterpret_cast<const char*>(description));
}
CUresult cuGreenCtxStreamCreate(CUstream* stream, CUgreenCtx context, unsigned, int) {
  return GiveNamed(stream, reinterpret_cast<const char*>(context));
}

CUresult cuCtxGetStreamPriorityRange(int*, int* highest) { return Give(highest, kHighestPriority); }
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int priority) {
  return GiveNamed(stream, priority == kHighestPriority ? "a high stream" : "a stream");
}
CUresult cuStreamQuery(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return CUDA_SUCCESS; }
CUresult cuStreamWaitValue32(CUstream, CUdeviceptr, cuuint32_t, unsigned) { return CUDA_SUCCESS; }
CUresult cuStreamWriteValue32(CUstream, CUdeviceptr address, cuuint32_t value, unsigned) {
  __atomic_store_n(reinterpret_cast<cuuint32_t*>(BytesAt(address)), value, __ATOMIC_RELEASE);
  return CUDA_SUCCESS;
}
CUresult cuEventCreate(CUevent* event, unsigned) {
  return Give(event, std::make_unique<CUevent_st>().release());
}
CUresult cuEventDestroy(CUevent event) {
  const std::unique_ptr<CUevent_st> owned(event);
  return CUDA_SUCCESS;
}
CUresult cuEventRecord(CUevent event, CUstream) {
  return Give(&event->recorded, std::chrono::steady_clock::now());
}
CUresult cuEventElapsedTime(float* milliseconds, CUevent from, CUevent to) {
  return Give(milliseconds,
              std::chrono::duration<float, std::milli>(to->recorded - from->recorded).count());
}

// A worker loads a kernel of its own as it starts.
CUresult cuModuleLoadDataEx(CUmodule* module, const void*, unsigned, CUjit_option*, void**) {
  return GiveHandle(module);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return GiveNamed(function, name);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  const char* path = std::getenv("STAND_IN_LAUNCHES");
  if (path == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  const std::string name = reinterpret_cast<const char*>(function);
  const bool held =
      name == "give_way" &&
      *reinterpret_cast<const uint32_t*>(BytesAt(*static_cast<CUdeviceptr*>(arguments[0]))) != 0;
  std::ofstream(path, std::ios::app) << name << (held ? ", held," : "") << " on "
                                     << reinterpret_cast<const char*>(config->hStream) << "\n";
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return Give(value, 0); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) { return Adopt(address, NewFile(size)); }
CUresult cuMemFree(CUdeviceptr address) {
  const std::lock_guard lock(mutex);
  const Allocation allocation = allocations.at(address);
  allocations.erase(address);
  munmap(BytesAt(address), allocation.size);
  close(allocation.fd);
  return CUDA_SUCCESS;
}
CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  const std::lock_guard lock(mutex);
  *start = address;
  return Give(size, allocations.at(address).size);
}
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps*) { return GiveHandle(pool); }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool, CUstream) {
  return cuMemAlloc(address, size);
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) { return cuMemFree(address); }

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  const std::lock_guard lock(mutex);
  *handle = {};
  std::snprintf(handle->reserved, sizeof(handle->reserved), "card %d %d", getpid(),
                allocations.at(address).fd);
  return CUDA_SUCCESS;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned) {
  int process = 0;
  int fd = 0;
  handle.reserved[sizeof(handle.reserved) - 1] = '\0';
  if (std::sscanf(handle.reserved, "card %d %d", &process, &fd) != 2)
    return CUDA_ERROR_INVALID_VALUE;
  std::snprintf(handle.reserved, sizeof(handle.reserved), "/proc/%d/fd/%d", process, fd);
  return Adopt(address, open(handle.reserved, O_RDWR | O_CLOEXEC));
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return cuMemFree(address); }

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return Give(size, kPageBytes);
}
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  return Give(address, reinterpret_cast<CUdeviceptr>(start) | kOnCard);
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  munmap(BytesAt(address), size);
  return CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*,
                     unsigned long long) {
  return Give(handle, NewFile(size));
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  close(static_cast<int>(handle));
  return CUDA_SUCCESS;
}
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  const void* bytes = mmap(BytesAt(address), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                           static_cast<int>(handle), 0);
  return bytes == MAP_FAILED ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}
CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType, unsigned long long) {
  return Give(static_cast<int*>(fd), dup(static_cast<int>(handle)));
}

// With $STAND_IN_PEER, imported memory passes for another card's, which is in reach if it is
// "near".
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd,
                                        CUmemAllocationHandleType) {
  return Give(handle, dup(static_cast<int>(reinterpret_cast<intptr_t>(fd))));
}
CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle) {
  properties->location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  return Give(&properties->location.id, std::getenv("STAND_IN_PEER") != nullptr);
}
CUresult cuDeviceCanAccessPeer(int* reaches, CUdevice, CUdevice) {
  const char* peer = std::getenv("STAND_IN_PEER");
  return Give(reaches, peer != nullptr && std::strcmp(peer, "near") == 0);
}

CUresult cuMemHostRegister(void*, size_t, unsigned) { return CUDA_SUCCESS; }
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* bytes, unsigned) {
  return Give(address, reinterpret_cast<CUdeviceptr>(bytes) | kOnCard);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) { return Copy(to, from, size); }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream) {
  return Copy(to, from, size);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream) {
  std::memcpy(BytesAt(to), from, size);
  return CUDA_SUCCESS;
}
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t size, CUstream) {
  std::memset(BytesAt(address), byte, size);
  return CUDA_SUCCESS;
}
