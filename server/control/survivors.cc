#include "server/control/survivors.h"

#include <atomic>

#include "server/control/buffer.h"

namespace shunter::control {

void Survivors::Add(std::weak_ptr<Buffer> buffer) {
  const std::lock_guard lock(mutex_);
  if (buffers_.size() > 2 * kept_) {
    std::erase_if(buffers_, [](const std::weak_ptr<Buffer>& old) { return old.expired(); });
    kept_ = buffers_.size();
  }
  buffers_.push_back(std::move(buffer));
}

std::vector<std::shared_ptr<Buffer>> Survivors::List() {
  std::vector<std::shared_ptr<Buffer>> alive;
  const std::lock_guard lock(mutex_);
  for (const std::weak_ptr<Buffer>& weak : buffers_) {
    if (std::shared_ptr<Buffer> buffer = weak.lock()) alive.push_back(std::move(buffer));
  }
  return alive;
}

void Survivors::Suspect(const absl::flat_hash_set<uint64_t>* written, const absl::Status& cause) {
  for (const std::shared_ptr<Buffer>& buffer : List()) {
    if (written == nullptr || written->contains(buffer->handle())) buffer->Suspect(cause);
  }
}

void Survivors::SuspectVulkanMemory(const absl::Status& cause) {
  for (const std::shared_ptr<Buffer>& buffer : List()) {
    if (buffer->memory().kind() == local::v1::Memory::VULKAN) buffer->Suspect(cause);
  }
}

void Survivors::Restore(const Link& link, std::function<void()> done) {
  const std::vector<std::shared_ptr<Buffer>> buffers = List();
  const auto left = std::make_shared<std::atomic<size_t>>(buffers.size() + 1);
  const auto count = [left, done = std::move(done)] {
    if (--*left == 0) done();
  };
  for (const std::shared_ptr<Buffer>& buffer : buffers) buffer->Restore(link, count);
  count();
}

}  // namespace shunter::control
