#include "server/control/staging.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/limits.h"

namespace shunter::control {
namespace {

constexpr uint64_t kSmallestBlock = 64 << 10;
// No client's handle has this bit.
constexpr uint64_t kStagingHandle = uint64_t{1} << 62;

}  // namespace

void Staging::Acquire(uint64_t size, const Granted& granted) {
  std::unique_lock lock(mutex_);
  size = std::bit_ceil(std::clamp(size, kSmallestBlock, 2 * kMaxStagingBytes));
  if (lent_bytes_ + size > kMaxStagingBytes) {
    const std::string message =
        absl::StrCat(worker_->device(), " has ", FormatBytes(lent_bytes_),
                     " of payloads in flight and no room for ", FormatBytes(size),
                     " more; the limit is ", FormatBytes(kMaxStagingBytes));
    lock.unlock();
    granted(absl::ResourceExhaustedError(message));
    return;
  }
  lent_bytes_ += size;
  // The same block each time if it can be, since graphs are cached by address.
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(),
                                  [&](const auto& block) { return block->size() == size; });
  if (found != idle_.rend()) {
    std::shared_ptr<Block> block = std::move(*found);
    idle_.erase(std::next(found).base());
    idle_bytes_ -= size;
    lock.unlock();
    granted(Lend(std::move(block)));
    return;
  }
  lock.unlock();
  if (const absl::Status status = Create(size, granted); !status.ok()) {
    Unreserve(size);
    granted(status);
  }
}

uint64_t Staging::bytes() const {
  const std::lock_guard lock(mutex_);
  return idle_bytes_ + lent_bytes_;
}

absl::Status Staging::Create(uint64_t size, const Granted& granted) {
  ASSIGN_OR_RETURN(const UniqueFd memory, CreateSharedMemory("shunter-staging", size));
  auto block = std::make_shared<Block>();
  ASSIGN_OR_RETURN(block->mapping,
                   Mapping::Shared(memory.get(), size, Mapping::Access::kReadWrite));
  internal::Request request;
  request.set_id(worker_->NewId());
  block->handle = kStagingHandle | request.id();
  request.mutable_create_buffer()->set_handle(block->handle);
  request.mutable_create_buffer()->set_staging(true);
  request.mutable_create_buffer()->set_size(size);
  request.mutable_create_buffer()->set_imported(local::v1::Memory::HOST);
  return worker_->Call(
      request,
      [self = shared_from_this(), block, granted](const absl::Status& status) {
        if (status.ok()) {
          granted(self->Lend(block));
        } else {
          self->Unreserve(block->size());
          granted(WithContext(status, "staging memory"));
        }
      },
      std::array{memory.get()});
}

Staging::Lease Staging::Lend(std::shared_ptr<Block> block) {
  const Block* lent = block.get();
  return {lent, [self = shared_from_this(), block = std::move(block)](const Block*) mutable {
            self->TakeBack(std::move(block));
          }};
}

void Staging::TakeBack(std::shared_ptr<Block> block) {
  // Declared first so that the blocks are unmapped after the lock is released.
  std::vector<std::shared_ptr<Block>> dropped;
  const std::lock_guard lock(mutex_);
  lent_bytes_ -= block->size();
  if (block->size() > kMaxIdleStagingBytes) {
    dropped.push_back(std::move(block));
  } else {
    idle_bytes_ += block->size();
    idle_.push_back(std::move(block));
  }
  for (; idle_bytes_ > kMaxIdleStagingBytes; idle_.pop_front()) {
    idle_bytes_ -= dropped.emplace_back(std::move(idle_.front()))->size();
  }
  for (const auto& unused : dropped) {
    internal::Request request;
    request.set_release_buffer(unused->handle);
    worker_->Send(request);
  }
}

void Staging::Unreserve(uint64_t size) {
  const std::lock_guard lock(mutex_);
  lent_bytes_ -= size;
}

}  // namespace shunter::control
