#include "backends/cuda/arena.h"

#include <algorithm>

#include "backends/cuda/memory.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// A chunk is an eighth of those before it, up to this, which bounds what is mapped beyond the
// largest claim.
constexpr uint64_t kLargestChunk = uint64_t{32} << 20;

}  // namespace

class Arena::Claim final : public Memory {
 public:
  Claim(Arena& arena, uint64_t size)
      : Memory(arena.address_, size, /*on_host=*/false), arena_(arena) {}

  ~Claim() override {
    arena_.context_.Bind();
    const std::lock_guard lock(arena_.mutex_);
    arena_.claims_.erase(arena_.claims_.find(size()));
    arena_.Shrink();
  }

 private:
  Arena& arena_;
};

absl::StatusOr<std::unique_ptr<Arena>> Arena::Create(const Context& context, hal::Budget& budget) {
  auto arena = std::make_unique<Arena>(context, budget);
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

absl::StatusOr<std::unique_ptr<hal::Memory>> Arena::Reserve(uint64_t size) {
  if (size > capacity_) return OutOfMemory(size);
  context_.Bind();
  const uint64_t goal = RoundUp(size, granularity_);
  const std::lock_guard lock(mutex_);
  // So that a refusal names all that is lacking, and not one chunk.
  if (goal > mapped_) RETURN_IF_ERROR(budget_.Take(goal - mapped_).status());
  while (mapped_ < goal) {
    if (const absl::Status status = Grow(goal); !status.ok()) {
      Shrink();
      return status;
    }
  }
  claims_.insert(size);
  return std::make_unique<Claim>(*this, size);
}

absl::Status Arena::Grow(uint64_t goal) {
  const uint64_t size = std::min(
      goal - mapped_, RoundUp(std::clamp<uint64_t>(mapped_ / 8, 1, kLargestChunk), granularity_));
  ASSIGN_OR_RETURN(hal::Budget::Charge charge, budget_.Take(size));
  CUmemGenericAllocationHandle handle = 0;
  const absl::Status created = CUDA_CALL(cuMemCreate, &handle, size, &properties_, 0);
  if (!created.ok())
    return absl::IsResourceExhausted(created) ? OutOfMemory(goal - mapped_) : created;
  const absl::Status status = CUDA_CALL(cuMemMap, address_ + mapped_, size, 0, handle, 0);
  // From here the mapping alone keeps the memory.
  Cu().cuMemRelease(handle);
  RETURN_IF_ERROR(status);
  chunks_.push_back({mapped_, std::move(charge)});
  mapped_ += size;
  const CUmemAccessDesc access = {properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return CUDA_CALL(cuMemSetAccess, address_ + chunks_.back().offset, size, &access, 1);
}

void Arena::Shrink() {
  const uint64_t needed = claims_.empty() ? 0 : *claims_.rbegin();
  while (!chunks_.empty() && chunks_.back().offset >= needed) {
    const uint64_t offset = chunks_.back().offset;
    Cu().cuMemUnmap(address_ + offset, mapped_ - offset);
    mapped_ = offset;
    chunks_.pop_back();
  }
}

}  // namespace shunter::cuda
