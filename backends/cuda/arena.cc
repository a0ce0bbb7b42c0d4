#include "backends/cuda/arena.h"

#include <algorithm>

#include "backends/cuda/memory.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// Chunks double up to this, which bounds what is mapped beyond the largest claim.
constexpr uint64_t kLargestChunk = uint64_t{32} << 20;

}  // namespace

absl::StatusOr<std::unique_ptr<Arena>> Arena::Create(const Context& context) {
  auto arena = std::make_unique<Arena>(context);
  arena->properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  arena->properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, context.card().device};
  RETURN_IF_ERROR(CUDA_CALL(cuMemGetAllocationGranularity, &arena->granularity_,
                            &arena->properties_, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
  arena->capacity_ =
      RoundUp(context.card().memory_bytes, std::max(kLargestChunk, arena->granularity_));
  RETURN_IF_ERROR(CUDA_CALL(cuMemAddressReserve, &arena->address_, arena->capacity_, 0, 0, 0));
  return arena;
}

Arena::~Arena() {
  if (address_ != 0) Cu().cuMemAddressFree(address_, capacity_);
}

absl::StatusOr<Arena::Claim> Arena::Reserve(uint64_t size) {
  if (size > capacity_) return OutOfMemory(size);
  const std::lock_guard lock(mutex_);
  while (mapped_ < size) {
    if (const absl::Status status = Grow(); !status.ok()) {
      Shrink();
      return absl::IsResourceExhausted(status) ? OutOfMemory(size) : status;
    }
  }
  return Claim(nullptr, [this, claim = claims_.insert(size)](void*) {
    context_.Bind();
    const std::lock_guard releasing(mutex_);
    claims_.erase(claim);
    Shrink();
  });
}

absl::Status Arena::Grow() {
  const uint64_t size = std::max(granularity_, std::min(mapped_, kLargestChunk));
  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuMemCreate, &handle, size, &properties_, 0));
  const absl::Status status = CUDA_CALL(cuMemMap, address_ + mapped_, size, 0, handle, 0);
  // From here the mapping alone keeps the memory.
  Cu().cuMemRelease(handle);
  RETURN_IF_ERROR(status);
  chunks_.push_back(mapped_);
  mapped_ += size;
  const CUmemAccessDesc access = {properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return CUDA_CALL(cuMemSetAccess, address_ + chunks_.back(), size, &access, 1);
}

void Arena::Shrink() {
  const uint64_t needed = claims_.empty() ? 0 : *claims_.rbegin();
  while (!chunks_.empty() && chunks_.back() >= needed) {
    Cu().cuMemUnmap(address_ + chunks_.back(), mapped_ - chunks_.back());
    mapped_ = chunks_.back();
    chunks_.pop_back();
  }
}

}  // namespace shunter::cuda
