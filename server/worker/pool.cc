#include "server/worker/pool.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "base/status.h"
#include "server/module/container.h"

namespace shunter::worker {
namespace {

constexpr uint64_t kSmallestSlab = uint64_t{2} << 20;
constexpr uint64_t kLargestSlab = uint64_t{64} << 20;
// An extent that overlaps its new place moves in pieces. A gap that needs more is not worth
// closing.
constexpr uint64_t kMostPiecesOfMove = 64;

uint64_t ExtentSize(uint64_t size) {
  return module::RoundUp(std::max<uint64_t>(size, 1), hal::kAlignment);
}

void ForEachSpan(hal::Operation& operation, const auto& visit) {
  if (auto* run = std::get_if<hal::Run>(&operation)) {
    std::ranges::for_each(run->bindings, visit);
  } else if (auto* transfer = std::get_if<hal::Transfer>(&operation)) {
    visit(transfer->from);
    visit(transfer->to);
  } else if (auto* clear = std::get_if<hal::Clear>(&operation)) {
    visit(clear->to);
  }
}

absl::Status LacksMemory(const Pool::Pooled& buffer) {
  const std::string which = "a pooled buffer of " + FormatBytes(buffer.size()) + " has no memory";
  if (!buffer.failure.ok()) return WithContext(buffer.failure, which);
  return absl::FailedPreconditionError(which + ": it has been freed, or is not yet allocated");
}

}  // namespace

uint64_t Pool::Slab::end() const {
  return extents.empty() ? 0 : extents.rbegin()->first + extents.rbegin()->second->size;
}

void Pool::Slab::Insert(Extent& extent, uint64_t offset) {
  extent.slab = this;
  extent.offset = offset;
  extents[offset] = &extent;
  used += extent.size;
}

void Pool::Slab::Remove(const Extent& extent) {
  extents.erase(extent.offset);
  used -= extent.size;
}

Pool::Pool(hal::Device& device, Background& background, uint64_t capacity)
    : device_(device),
      background_(background),
      slab_bytes_(std::clamp(std::bit_floor(capacity / 8), kSmallestSlab, kLargestSlab)) {}

// A small extent must not keep a large slab.
bool Pool::Suits(const Slab& slab, uint64_t size) const {
  const uint64_t whole = slab.memory->size();
  return slab.used + size <= whole && (whole <= slab_bytes_ || size >= whole - whole / 8);
}

std::shared_ptr<const Pool::Extent> Pool::Carve(uint64_t size) {
  size = ExtentSize(size);
  const auto find_room = [size](const Slab& slab) -> std::optional<uint64_t> {
    if (slab.end() + size <= slab.memory->size()) return slab.end();
    uint64_t free = 0;
    for (const auto& [offset, extent] : slab.extents) {
      if (offset - free >= size) return free;
      free = offset + extent->size;
    }
    return std::nullopt;
  };
  for (Slab& slab : slabs_) {
    const std::optional<uint64_t> offset = Suits(slab, size) ? find_room(slab) : std::nullopt;
    if (!offset) continue;
    auto extent = std::make_shared<Extent>(Extent{.size = size});
    slab.Insert(*extent, *offset);
    const Extent* const lent = extent.get();
    return {lent, [this, extent = std::move(extent)](const Extent*) { Release(*extent); }};
  }
  return nullptr;
}

Outcome Pool::Grow(uint64_t size) {
  using Made = absl::StatusOr<std::shared_ptr<hal::Memory>>;
  size = ExtentSize(size);
  // What is left of a slab is then never over a fifth of it.
  const bool shares = size <= slab_bytes_ / 4;
  if (shares && growing_) return growing_;
  if (shares) growing_ = std::make_shared<Eventual<void>>();
  const auto outcome = std::make_shared<Eventual<void>>();
  background_.Insist(
      Background::Kind::kMemory, size,
      [&device = device_, &background = background_, size,
       usual = shares ? slab_bytes_ : size]() -> Made {
        auto memory = device.Allocate(usual);
        if (!memory.ok() && size < usual) memory = device.Allocate(size);
        RETURN_IF_ERROR(memory.status());
        return background.Share(*std::move(memory));
      },
      [this, outcome, shares](const Made& memory) {
        if (memory.ok()) slabs_.push_back({*memory});
        const Outcome others = shares ? std::exchange(growing_, nullptr) : nullptr;
        Settle(*outcome, memory.status());
        if (others) Settle(*others, absl::OkStatus());
        // Whoever asked may have been cancelled.
        LimitIdle();
      });
  return outcome;
}

absl::StatusOr<Pool::Pins> Pool::Bind(std::span<hal::Operation> operations) {
  std::vector<std::shared_ptr<const Extent>> held;
  absl::Status status;
  for (hal::Operation& operation : operations) {
    ForEachSpan(operation, [&](hal::Span& span) {
      const auto* buffer = dynamic_cast<const Pooled*>(span.memory);
      if (buffer == nullptr) return;
      if (!buffer->extent) return status.Update(LacksMemory(*buffer));
      held.push_back(buffer->extent);
      span.memory = buffer->extent->slab->memory.get();
      span.offset += buffer->extent->offset;
    });
  }
  RETURN_IF_ERROR(status);
  ++pins_;
  return Pins(nullptr, [this, held = std::move(held)](void*) { --pins_; });
}

void Pool::Thaw() { Settle(*std::exchange(frozen_, nullptr), absl::OkStatus()); }

// Slabs are taken in order, so those before the one in hand are packed already, and an extent only
// moves to where nothing is still to be read.
std::vector<hal::Operation> Pool::Compact() {
  slabs_.sort([](const Slab& a, const Slab& b) { return a.used > b.used; });
  std::vector<hal::Operation> moves;
  for (auto source = slabs_.begin(); source != slabs_.end(); ++source) {
    const std::map<uint64_t, Extent*> extents = std::exchange(source->extents, {});
    source->used = 0;
    for (const auto& [from, extent] : extents) {
      const uint64_t size = extent->size;
      Slab& target = *std::find_if(slabs_.begin(), source, [&](const Slab& slab) {
        return Suits(slab, size) && slab.end() + size <= slab.memory->size();
      });
      const uint64_t to = target.end();
      const uint64_t piece = &target == &*source ? std::min(size, from - to) : size;
      const bool stays = piece * kMostPiecesOfMove < size;
      target.Insert(*extent, stays ? from : to);
      for (uint64_t done = 0; !stays && done < size; done += piece) {
        const uint64_t bytes = std::min(piece, size - done);
        moves.emplace_back(hal::Transfer{{source->memory.get(), from + done, bytes},
                                         {target.memory.get(), to + done, bytes}});
      }
    }
  }
  return moves;
}

void Pool::DropIdle() {
  slabs_.remove_if([](const Slab& slab) { return slab.extents.empty(); });
}

uint64_t Pool::bytes() const {
  uint64_t bytes = 0;
  for (const Slab& slab : slabs_) bytes += slab.memory->size();
  return bytes;
}

uint64_t Pool::used() const {
  uint64_t used = 0;
  for (const Slab& slab : slabs_) used += slab.used;
  return used;
}

uint64_t Pool::spare() const {
  uint64_t gaps = 0;
  for (const Slab& slab : slabs_) gaps += slab.memory->size() - slab.used;
  return gaps / slab_bytes_ * slab_bytes_;
}

void Pool::Release(const Extent& extent) {
  extent.slab->Remove(extent);
  if (extent.slab->extents.empty()) LimitIdle();
}

void Pool::LimitIdle() {
  // An empty slab may then be one that copies are reading.
  if (frozen_) return;
  uint64_t idle = 0;
  for (const Slab& slab : slabs_) idle += slab.extents.empty() ? slab.memory->size() : 0;
  if (idle > kMaxIdleBytes) DropIdle();
}

}  // namespace shunter::worker
