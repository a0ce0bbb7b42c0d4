#include "backends/vulkan/allocator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace shunter::vulkan {
namespace {

constexpr uint64_t kLeastSlabBytes = 256 << 10;
constexpr uint64_t kMostSlabBytes = 64 << 20;
constexpr uint64_t kPageBytes = 4096;
constexpr uint64_t kStagingBytes = 8 << 20;

}  // namespace

// Only what is carved from a slab counts against the budget, so a slab is small beside that.
Allocator::Allocator(Context& context, hal::Budget& budget)
    : context_(context),
      budget_(budget),
      slab_bytes_(std::clamp(std::bit_floor(budget.limit() / 16), kLeastSlabBytes, kMostSlabBytes)),
      heaps_(context) {}

absl::StatusOr<std::unique_ptr<Allocator>> Allocator::Create(Context& context,
                                                             hal::Budget& budget) {
  auto allocator = std::make_unique<Allocator>(context, budget);
  constexpr uint64_t kPatternBytes = 256 * Commands::kPatternRun;
  ASSIGN_OR_RETURN(allocator->patterns_, allocator->AllocateMapped(kPatternBytes));
  for (uint64_t i = 0; i < kPatternBytes; ++i) {
    allocator->patterns_->mapped[i] = static_cast<std::byte>(i / Commands::kPatternRun);
  }
  ASSIGN_OR_RETURN(allocator->upload_pool_, context.CreateCommandPool(context.upload_queue()));
  ASSIGN_OR_RETURN(allocator->uploaded_, context.CreateTimeline());
  return allocator;
}

std::unique_ptr<Memory> Allocator::Describe(const std::shared_ptr<Block>& block, uint64_t offset,
                                            uint64_t size) {
  auto memory = std::make_unique<Memory>();
  memory->serial = ++serial_;
  if (!block) return memory;
  memory->region = {block->buffer.get(), offset, size};
  if (block->mapped != nullptr) memory->mapped = block->mapped + offset;
  memory->owner = block;
  return memory;
}

Allocator::Result Allocator::Allocate(uint64_t size) {
  RETURN_IF_ERROR(context_.health());
  if (size == 0) return Describe(nullptr, 0, 0);
  RETURN_IF_ERROR(heaps_.CheckSize(size));
  ASSIGN_OR_RETURN(hal::Budget::Charge charge, budget_.Take(RoundUp(size, hal::kAlignment)));
  std::unique_ptr<Memory> memory = size <= slab_bytes_ / 4 ? Carve(size) : nullptr;
  if (!memory) {
    ASSIGN_OR_RETURN(const auto block,
                     Insist([&] { return heaps_.Allocate(Heaps::Place::kDevice, size); }));
    memory = Describe(block, 0, size);
  }
  memory->charge = std::move(charge);
  return memory;
}

std::unique_ptr<Memory> Allocator::Carve(uint64_t size) {
  const uint64_t taken = RoundUp(size, hal::kAlignment);
  const std::lock_guard lock(slab_mutex_);
  for (auto slab = slabs_.begin();; ++slab) {
    if (slab == slabs_.end()) {
      auto block = heaps_.Allocate(Heaps::Place::kDevice, slab_bytes_);
      if (!block.ok()) return nullptr;
      slab = slabs_.insert(slab, {*std::move(block), FreeList(slab_bytes_)});
    }
    if (const std::optional<uint64_t> offset = slab->holes.Take(taken)) {
      std::unique_ptr<Memory> memory = Describe(slab->block, *offset, size);
      memory->owner = {nullptr, [=, this](void*) { Return(slab, *offset, taken); }};
      return memory;
    }
  }
}

void Allocator::Return(Slabs::iterator slab, uint64_t offset, uint64_t size) {
  const std::lock_guard lock(slab_mutex_);
  slab->holes.Return(offset, size);
  const auto unused = [](const Slab& one) { return one.holes.unused(); };
  // One is kept, so that a buffer made and released in turn costs no allocation.
  if (unused(*slab) && std::ranges::count_if(slabs_, unused) > 1) slabs_.erase(slab);
}

absl::StatusOr<std::shared_ptr<Block>> Allocator::Insist(
    const std::function<absl::StatusOr<std::shared_ptr<Block>>()>& make) {
  auto block = make();
  if (!absl::IsResourceExhausted(block.status())) return block;
  return DropUnusedSlabs() ? make() : block;
}

bool Allocator::DropUnusedSlabs() {
  const std::lock_guard lock(slab_mutex_);
  return slabs_.remove_if([](const Slab& slab) { return slab.holes.unused(); }) > 0;
}

void Allocator::Trim() {
  DropUnusedSlabs();
  const std::lock_guard lock(upload_mutex_);
  staging_.reset();
}

Allocator::Result Allocator::AllocateZeroed(uint64_t size) {
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory, Allocate(size));
  if (memory->mapped != nullptr) {
    std::memset(memory->mapped, 0, size);
  } else if (size > 0) {
    const std::lock_guard lock(upload_mutex_);
    RETURN_IF_ERROR(Upload([&](const Commands& commands) { commands.Fill(memory->region, 0); }));
  }
  return memory;
}

Allocator::Result Allocator::AllocateCopy(std::span<const std::byte> bytes) {
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory, Allocate(bytes.size()));
  if (memory->mapped != nullptr) {
    std::memcpy(memory->mapped, bytes.data(), bytes.size());
    return memory;
  }
  for (uint64_t offset = 0; offset < bytes.size(); offset += kStagingBytes) {
    const uint64_t size = std::min(kStagingBytes, bytes.size() - offset);
    // For each piece, so that a large weight does not hold up a new buffer.
    const std::lock_guard lock(upload_mutex_);
    if (!staging_) {
      ASSIGN_OR_RETURN(staging_, AllocateMapped(kStagingBytes));
    }
    std::memcpy(staging_->mapped, &bytes[offset], size);
    RETURN_IF_ERROR(Upload([&](const Commands& commands) {
      commands.Copy({staging_->buffer.get()}, memory->Part(offset, size));
    }));
  }
  return memory;
}

absl::Status Allocator::Upload(const std::function<void(const Commands&)>& record) {
  ASSIGN_OR_RETURN(Commands commands,
                   Commands::Begin(context_, upload_pool_.get(), patterns(), /*reused=*/false));
  record(commands);
  RETURN_IF_ERROR(commands.End());
  const TimelinePoint end = {uploaded_.get(), ++uploads_};
  RETURN_IF_ERROR(context_.Submit(context_.upload_queue(), {}, std::array{commands.handle()}, end));
  // If the wait fails, nothing says when the memory would be safe to use again.
  const absl::Status waited = ToStatus(context_.Wait(end), "wait for an upload");
  if (!waited.ok()) context_.Lose(waited);
  return context_.health();
}

absl::StatusOr<hal::SharedMemory> Allocator::AllocateShared(uint64_t size) {
  const Card& card = context_.card();
  if (!card.unified && card.shares_memory && size > 0) return AllocateExported(size);
  hal::SharedMemory shared;
  if (!card.unified || size == 0) {
    ASSIGN_OR_RETURN(shared.memory, AllocateZeroed(size));
    return shared;
  }
  RETURN_IF_ERROR(heaps_.CheckSize(size));
  ASSIGN_OR_RETURN(hal::Budget::Charge charge, budget_.Take(RoundUp(size, kPageBytes)));
  ASSIGN_OR_RETURN(shared.fd, CreateSharedMemory("shunter-buffer", size));
  ASSIGN_OR_RETURN(Mapping pages,
                   Mapping::Shared(shared.fd.get(), size, Mapping::Access::kReadWrite));
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory, ImportHost(pages.bytes()));
  memory->charge = std::move(charge);
  memory->pages = std::move(pages);
  shared.memory = std::move(memory);
  shared.mapped_size = size;
  return shared;
}

absl::StatusOr<hal::SharedMemory> Allocator::AllocateExported(uint64_t size) {
  RETURN_IF_ERROR(context_.health());
  RETURN_IF_ERROR(heaps_.CheckSize(size));
  ASSIGN_OR_RETURN(hal::Budget::Charge charge, budget_.Take(RoundUp(size, kPageBytes)));
  ASSIGN_OR_RETURN(const auto block, Insist([&] { return heaps_.AllocateExportable(size); }));
  ASSIGN_OR_RETURN(UniqueFd fd, heaps_.Export(*block));
  std::unique_ptr<Memory> memory = Describe(block, 0, size);
  memory->charge = std::move(charge);
  memory->external = true;
  const std::lock_guard lock(upload_mutex_);
  RETURN_IF_ERROR(Upload([&](const Commands& commands) {
    commands.Fill(memory->Part(0, block->size), 0);
    commands.Release({&memory->region.buffer, 1});
  }));
  return hal::SharedMemory{std::move(memory), hal::FdKind::kVulkan, std::move(fd), block->size,
                           block->type};
}

Allocator::Result Allocator::ImportFd(int fd, uint64_t size, uint32_t memory_type) {
  RETURN_IF_ERROR(context_.health());
  if (!context_.card().shares_memory) {
    return absl::FailedPreconditionError(context_.card().name +
                                         " does not import memory by fd; use a host buffer");
  }
  ASSIGN_OR_RETURN(const auto block, Insist([&] { return heaps_.Import(fd, size, memory_type); }));
  std::unique_ptr<Memory> memory = Describe(block, 0, size);
  memory->external = true;
  return memory;
}

Allocator::Result Allocator::ImportHost(std::span<std::byte> bytes) {
  RETURN_IF_ERROR(context_.health());
  if (bytes.empty()) return Describe(nullptr, 0, 0);
  if (const auto block = Insist([&] { return heaps_.Import(bytes); }); block.ok()) {
    return Describe(*block, 0, bytes.size());
  }
  // AMD's kernel driver, for one, takes only anonymous pages.
  ASSIGN_OR_RETURN(const auto block,
                   Insist([&] { return heaps_.Allocate(Heaps::Place::kHost, bytes.size()); }));
  std::unique_ptr<Memory> memory = Describe(block, 0, bytes.size());
  memory->shadow = std::make_unique<Shadow>(Shadow{bytes.data()});
  return memory;
}

}  // namespace shunter::vulkan
