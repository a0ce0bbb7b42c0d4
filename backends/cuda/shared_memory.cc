#include "backends/cuda/shared_memory.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

CUmemAllocationProp PropertiesFor(const Card& card) {
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
          .location = {CU_MEM_LOCATION_TYPE_DEVICE, card.device}};
}

absl::StatusOr<uint64_t> MappedSize(const Card& card, uint64_t size) {
  if (size > card.memory_bytes) return OutOfMemory(size);
  const CUmemAllocationProp properties = PropertiesFor(card);
  size_t granularity = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuMemGetAllocationGranularity, &granularity, &properties,
                            CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  return RoundUp(size, granularity);
}

class MappedMemory final : public Memory {
 public:
  MappedMemory(const Context& context, CUdeviceptr address, uint64_t size, uint64_t mapped_size)
      : Memory(address, size, /*on_host=*/false), context_(context), mapped_size_(mapped_size) {}

  ~MappedMemory() override {
    if (address() == 0) return;
    context_.Bind();
    Cu().cuMemUnmap(address(), mapped_size_);
    Cu().cuMemAddressFree(address(), mapped_size_);
  }

 private:
  const Context& context_;
  uint64_t mapped_size_;
};

class IpcMemory final : public Memory {
 public:
  IpcMemory(const Context& context, CUdeviceptr address, uint64_t size)
      : Memory(address, size, /*on_host=*/false), context_(context) {}

  ~IpcMemory() override {
    context_.Bind();
    Cu().cuIpcCloseMemHandle(address());
  }

 private:
  const Context& context_;
};

bool MayMap(const Card& card, CUdevice owner, hal::FdKind kind) {
  if (owner == card.device) return true;
  int reaches = 0;
  return kind == hal::FdKind::kCudaPeer &&
         Cu().cuDeviceCanAccessPeer(&reaches, card.device, owner) == CUDA_SUCCESS && reaches != 0;
}

// The mapping keeps the memory once the handle is released.
absl::StatusOr<std::unique_ptr<Memory>> Map(const Context& context,
                                            CUmemGenericAllocationHandle handle, uint64_t size,
                                            uint64_t mapped_size) {
  CUdeviceptr address = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuMemAddressReserve, &address, mapped_size, 0, 0, 0));
  auto memory = std::make_unique<MappedMemory>(context, address, size, mapped_size);
  RETURN_IF_ERROR(CUDA_CALL(cuMemMap, address, mapped_size, 0, handle, 0));
  const CUmemAccessDesc access = {PropertiesFor(context.card()).location,
                                  CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  RETURN_IF_ERROR(CUDA_CALL(cuMemSetAccess, address, mapped_size, &access, 1));
  return memory;
}

}  // namespace

absl::StatusOr<hal::SharedMemory> AllocateShared(const Context& context, hal::Budget& budget,
                                                 CUstream stream, uint64_t size) {
  hal::SharedMemory shared = {.kind = hal::FdKind::kCuda};
  if (size == 0) {
    shared.memory = std::make_unique<MappedMemory>(context, 0, 0, 0);
    return shared;
  }
  ASSIGN_OR_RETURN(shared.mapped_size, MappedSize(context.card(), size));
  ASSIGN_OR_RETURN(hal::Budget::Charge charge, budget.Take(shared.mapped_size));
  const CUmemAllocationProp properties = PropertiesFor(context.card());
  CUmemGenericAllocationHandle handle = 0;
  const absl::Status created = CUDA_CALL(cuMemCreate, &handle, shared.mapped_size, &properties, 0);
  if (!created.ok()) return absl::IsResourceExhausted(created) ? OutOfMemory(size) : created;
  const absl::Cleanup release = [handle] { Cu().cuMemRelease(handle); };
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory, Map(context, handle, size, shared.mapped_size));
  memory->Carry(std::move(charge));
  // All of it, since all of it can be mapped.
  RETURN_IF_ERROR(CUDA_CALL(cuMemsetD8Async, memory->address(), 0, shared.mapped_size, stream));
  RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, stream));
  int fd = -1;
  RETURN_IF_ERROR(CUDA_CALL(cuMemExportToShareableHandle, &fd, handle,
                            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
  shared.fd = UniqueFd(fd);
  shared.memory = std::move(memory);
  return shared;
}

absl::StatusOr<hal::SharedMemory> ImportShared(const Context& context, hal::FdKind kind, int fd,
                                               uint64_t size) {
  CUmemGenericAllocationHandle handle = 0;
  const absl::Status imported =
      CUDA_CALL(cuMemImportFromShareableHandle, &handle, reinterpret_cast<void*>(intptr_t{fd}),
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  if (!imported.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the fd is not exported CUDA memory: ", imported.message()));
  }
  const absl::Cleanup release = [handle] { Cu().cuMemRelease(handle); };
  CUmemAllocationProp properties = {};
  RETURN_IF_ERROR(CUDA_CALL(cuMemGetAllocationPropertiesFromHandle, &properties, handle));
  if (properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
      !MayMap(context.card(), properties.location.id, kind)) {
    return absl::InvalidArgumentError("the fd's memory is not on this GPU");
  }
  ASSIGN_OR_RETURN(const uint64_t mapped_size, MappedSize(context.card(), size));
  auto memory = Map(context, handle, size, mapped_size);
  if (memory.ok())
    return hal::SharedMemory{*std::move(memory), hal::FdKind::kCuda, {}, mapped_size};
  return absl::InvalidArgumentError(
      absl::StrCat("cannot map ", size,
                   " bytes of the fd's memory; give its size: ", memory.status().message()));
}

absl::StatusOr<std::unique_ptr<Memory>> ImportIpcHandle(const Context& context,
                                                        std::string_view handle, uint64_t size) {
  CUipcMemHandle given = {};
  if (handle.size() != sizeof(given.reserved)) {
    return absl::InvalidArgumentError(absl::StrCat("the handle has ", handle.size(),
                                                   " bytes, expected ", sizeof(given.reserved)));
  }
  handle.copy(given.reserved, handle.size());
  CUdeviceptr address = 0;
  const absl::Status opened =
      CUDA_CALL(cuIpcOpenMemHandle, &address, given, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  if (!opened.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the handle names no memory that this GPU can open: ", opened.message()));
  }
  auto memory = std::make_unique<IpcMemory>(context, address, size);
  // A kernel that ran past the end would fault, and take every client's work with it.
  CUdeviceptr start = 0;
  size_t whole = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuMemGetAddressRange, &start, &whole, address));
  const uint64_t held = whole - (address - start);
  if (size <= held) return memory;
  return absl::InvalidArgumentError(
      absl::StrCat("the handle's memory has ", held, " bytes, not ", size));
}

}  // namespace shunter::cuda
