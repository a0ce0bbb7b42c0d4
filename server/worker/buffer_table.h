#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "server/worker/buffer.h"
#include "server/worker/callback.h"
#include "server/worker/pool.h"
#include "server/worker/quotas.h"

namespace shunter::worker {

// A device's buffers, files and callbacks, by handle. For the scheduler thread only.
class BufferTable {
 public:
  // Each buffer is a mapping, of which Linux allows 65,530 by default, and the worker needs some of
  // its own. Staging gets more room, so that transfers still work.
  static constexpr long kMaxBuffers = 32768;
  static constexpr long kMaxBuffersWithStaging = 49152;
  // Each is an open fd.
  static constexpr long kMaxFiles = 4096;
  static constexpr long kMaxFilesOfSession = 1024;

  using Result = absl::StatusOr<std::shared_ptr<Buffer>>;

  BufferTable(hal::Device& device, Background& background, Callbacks& callbacks, Quotas& quotas)
      : device_(device), background_(background), callbacks_(callbacks), quotas_(quotas) {}

  // Calls `made`, now or later. `fd` is the one that the request carries, if it has one.
  void Create(const internal::CreateBuffer& request, absl::StatusOr<UniqueFd> fd,
              std::function<void(const Result&)> made);
  void Release(uint64_t handle) { buffers_.erase(handle); }
  // Of those that count against the device's budget, but for pooled ones.
  uint64_t bytes() const { return tally_->used(); }

  // Each fails if the handle is of another kind.
  Result FindBuffer(uint64_t handle) const;
  Result FindFile(uint64_t handle) const;
  Result FindCallback(uint64_t handle) const;

 private:
  using Made = std::function<void(const Result&)>;

  absl::Status CheckCount(bool staging) const;
  void CreateMemory(const internal::CreateBuffer& request, UniqueFd fd, Made made);
  Result CreatePooled(uint64_t size, Account* account) const;
  // One more file or callback counts until the result is destroyed.
  absl::StatusOr<std::shared_ptr<void>> CountFile(const std::string& session);
  void CreateFile(const internal::CreateBuffer& request, UniqueFd fd, Made made);
  Result Find(uint64_t handle, const char* kind) const;

  hal::Device& device_;
  Background& background_;
  Callbacks& callbacks_;
  Quotas& quotas_;
  const std::shared_ptr<hal::Budget> tally_ = std::make_shared<hal::Budget>(0);
  // Every buffer holds a copy of one of these, so that its use count counts them.
  const std::shared_ptr<void> census_ = std::make_shared<bool>();
  const std::shared_ptr<void> file_census_ = std::make_shared<bool>();
  // By session. Each of its files and callbacks holds a copy too.
  absl::flat_hash_map<std::string, std::weak_ptr<void>> session_censuses_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Buffer>> buffers_;
};

}  // namespace shunter::worker
