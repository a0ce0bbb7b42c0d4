#include "backends/cuda/memory.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// Freed memory beyond this goes back to the driver at once.
constexpr uint64_t kPoolKeeps = uint64_t{64} << 20;
// The pool hands out multiples of this.
constexpr uint64_t kPoolUnit = 512;

class PooledMemory final : public Memory {
 public:
  PooledMemory(const Context& context, CUstream stream, CUdeviceptr address, uint64_t size)
      : Memory(address, size, /*on_host=*/false), context_(context), stream_(stream) {}

  ~PooledMemory() override {
    if (address() == 0) return;
    context_.Bind();
    Cu().cuMemFreeAsync(address(), stream_);
    // The pool shrinks only when a stream is synchronised.
    Cu().cuStreamSynchronize(stream_);
  }

 private:
  const Context& context_;
  CUstream stream_;
};

class PinnedMemory final : public Memory {
 public:
  PinnedMemory(const Context& context, CUdeviceptr address, std::span<std::byte> bytes)
      : Memory(address, bytes.size(), /*on_host=*/true), context_(context), host_(bytes.data()) {}

  ~PinnedMemory() override {
    if (size() == 0) return;
    context_.Bind();
    Cu().cuMemHostUnregister(host_);
  }

  std::byte* host_address() const override { return host_; }

 private:
  const Context& context_;
  std::byte* host_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Allocator>> Allocator::Create(const Context& context) {
  auto allocator = std::make_unique<Allocator>(context);
  CUmemPoolProps properties = {};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, context.card().device};
  CUmemoryPool pool = nullptr;
  RETURN_IF_ERROR(CUDA_CALL(cuMemPoolCreate, &pool, &properties));
  allocator->pool_.reset(pool);
  cuuint64_t keeps = kPoolKeeps;
  RETURN_IF_ERROR(
      CUDA_CALL(cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keeps));
  // Zeroing is a kernel, which should not queue behind a long grid.
  ASSIGN_OR_RETURN(allocator->stream_, CreateStream(Priority::kHigh));
  ASSIGN_OR_RETURN(allocator->upload_stream_, CreateStream());
  return allocator;
}

absl::StatusOr<std::unique_ptr<Memory>> Allocator::Allocate(uint64_t size) {
  if (size > context_.card().memory_bytes) return OutOfMemory(size);
  CUdeviceptr address = 0;
  if (size == 0) return std::make_unique<PooledMemory>(context_, stream_.get(), address, size);
  const absl::Status status =
      CUDA_CALL(cuMemAllocFromPoolAsync, &address, size, pool_.get(), stream_.get());
  auto memory =
      std::make_unique<PooledMemory>(context_, stream_.get(), status.ok() ? address : 0, size);
  // After a failure too, so that the pool gives back what it gathered on the way.
  RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, stream_.get()));
  if (absl::IsResourceExhausted(status)) return OutOfMemory(size);
  RETURN_IF_ERROR(status);
  return memory;
}

absl::StatusOr<std::unique_ptr<Memory>> Allocator::Allocate(uint64_t size, hal::Budget& budget) {
  if (size > context_.card().memory_bytes) return OutOfMemory(size);
  ASSIGN_OR_RETURN(hal::Budget::Charge charge, budget.Take(RoundUp(size, kPoolUnit)));
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory, Allocate(size));
  memory->Carry(std::move(charge));
  return memory;
}

absl::StatusOr<std::unique_ptr<Memory>> Allocator::AllocateZeroed(uint64_t size,
                                                                  hal::Budget& budget) {
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory, Allocate(size, budget));
  if (size == 0) return memory;
  RETURN_IF_ERROR(CUDA_CALL(cuMemsetD8Async, memory->address(), 0, size, stream_.get()));
  RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, stream_.get()));
  return memory;
}

absl::StatusOr<std::unique_ptr<Memory>> Allocator::AllocateCopy(std::span<const std::byte> bytes,
                                                                hal::Budget& budget) {
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory, Allocate(bytes.size(), budget));
  if (bytes.empty()) return memory;
  RETURN_IF_ERROR(CUDA_CALL(cuMemcpyHtoDAsync, memory->address(), bytes.data(), bytes.size(),
                            upload_stream_.get()));
  RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, upload_stream_.get()));
  return memory;
}

absl::StatusOr<std::unique_ptr<Memory>> PinHostMemory(const Context& context,
                                                      std::span<std::byte> bytes) {
  CUdeviceptr address = 0;
  if (!bytes.empty()) {
    RETURN_IF_ERROR(WithContext(
        CUDA_CALL(cuMemHostRegister, bytes.data(), bytes.size(), CU_MEMHOSTREGISTER_DEVICEMAP),
        absl::StrCat("pinning ", FormatBytes(bytes.size()), " of host memory")));
    absl::Status status = CUDA_CALL(cuMemHostGetDevicePointer, &address, bytes.data(), 0);
    if (!status.ok()) {
      Cu().cuMemHostUnregister(bytes.data());
      return status;
    }
  }
  return std::make_unique<PinnedMemory>(context, address, bytes);
}

absl::Status OutOfMemory(uint64_t wanted) {
  size_t free = 0;
  size_t total = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuMemGetInfo, &free, &total));
  return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", FormatBytes(wanted), ": ",
                                                   FormatBytes(free), " of the GPU's ",
                                                   FormatBytes(total), " is free"));
}

}  // namespace shunter::cuda
