#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/control/cover.h"
#include "server/control/device.h"

namespace shunter::control {

// A client's buffer. The worker lets its memory go after this is destroyed and the work that uses
// it has finished. An imported file or callback is one of these too, of size 0.
// One that has an fd passes to its device's next worker. Thread-safe.
class Buffer : public std::enable_shared_from_this<Buffer> {
 public:
  using Created = std::function<void(absl::StatusOr<std::shared_ptr<Buffer>>)>;

  // With a worker's NewId, this makes a handle for the front's own use. No client's has this bit.
  static constexpr uint64_t kOwnHandle = uint64_t{1} << 62;

  struct Source {
    uint64_t size = 0;
    // A client's memory to import. Without it, the memory is new.
    UniqueFd fd;
    bool staging = false;
    // Or a cudaIpcMemHandle_t.
    std::string ipc_handle;
    // Present if `fd` is a Vulkan allocation.
    std::optional<local::v1::VulkanAllocation> vulkan;
    // As in shunter.v1.CreateBufferRequest.
    bool pooled = false;
    // It holds a call's state, and so is never exported.
    bool state = false;
    // If set, `fd` is a file or a callback, which only the worker keeps.
    local::v1::ImportFile::Kind file = local::v1::ImportFile::KIND_UNSPECIFIED;
    // Whose quota it counts against.
    std::optional<uint32_t> tenant;
    // For a file or a callback: the id of its session.
    std::string session;
  };

  static void Create(const Link& link, uint64_t handle, Source source, const Created& created);
  // In buffer_recovery.cc. Likewise, but waits for a worker, and asks the next if that one dies.
  static void CreateOn(const Device& device, uint64_t handle, const std::shared_ptr<Source>& source,
                       const Created& created, int retries);

  Buffer(Link link, uint64_t handle, uint64_t size);
  ~Buffer();

  // What the worker calls it.
  uint64_t handle() const { return handle_; }
  uint64_t size() const { return size_; }
  const std::string& device() const { return device_; }
  Link link() const;
  std::shared_ptr<Worker> worker() const;
  // For exporting. The fd is negative if the buffer is empty, or its device exports nothing.
  const local::v1::Memory& memory() const { return memory_; }
  int fd() const { return fd_.get(); }
  bool pooled() const { return pooled_; }

  // Fails if it is a file or a callback.
  absl::Status CheckIsMemory() const;
  // Fails if it went with its worker.
  absl::Status CheckAlive() const;
  // OK if work on `worker` can use it.
  absl::Status CheckOn(const Worker& worker) const;

  // Also fails if the buffer went with its worker, or is no memory.
  absl::Status CheckRange(uint64_t offset, uint64_t size) const;

  // In buffer_recovery.cc. A suspect buffer may be half written, and stays so until all of it is
  // overwritten or it is trusted.
  void Suspect(const absl::Status& cause);
  bool suspect() const { return suspect_; }
  // DATA_LOSS if it is suspect.
  absl::Status CheckTrusted() const;
  void NoteOverwritten(uint64_t offset, uint64_t size);
  void Trust() { suspect_ = false; }
  // Gives the memory to a new worker, under the same handle, or else finds it lost.
  void Restore(const Link& link, const std::function<void()>& done);

  // Copies through staging, on the copy lane, waiting for a new worker if it must. `bytes` stays
  // valid until `done`.
  void Write(uint64_t offset, std::string_view bytes, const Done& done);
  void Read(uint64_t offset, uint64_t size, std::string& bytes, const Done& done);

  // In buffer_alias.cc. Calls `reached`, perhaps at once, with a handle by which copies on `worker`
  // can use this memory, or with why they cannot. Either answer stands while the buffer does.
  using Reached = std::function<void(const absl::StatusOr<uint64_t>&)>;
  void ReachFrom(const std::shared_ptr<Worker>& worker, const Reached& reached);

 private:
  // This memory, as another worker has imported it.
  struct Alias {
    std::shared_ptr<Worker> worker;
    uint64_t handle = 0;
    std::optional<absl::Status> outcome;
    std::vector<Reached> waiting;
  };

  void SettleAlias(const std::shared_ptr<Worker>& worker, const absl::Status& status);
  // Copies between `offset` here and the start of a block.
  void Copy(Worker& worker, const Staging::Lease& block, bool to_block, uint64_t offset,
            uint64_t size, const Done& done) const;
  // Does `transfer` with the buffer's worker, and again with the next if that one dies.
  using Transfer = std::function<void(const Link&, const Done&)>;
  void Persist(const Transfer& transfer, const Done& done, int retries);

  const std::string device_;
  const uint64_t handle_;
  const uint64_t size_;
  local::v1::Memory memory_;
  UniqueFd fd_;
  bool pooled_ = false;
  local::v1::ImportFile::Kind file_ = local::v1::ImportFile::KIND_UNSPECIFIED;
  // Its part of the worker's buffer_bytes.
  uint64_t counted_ = 0;
  // If it survives its workers, what gives it to the next. Set before anybody has the buffer.
  std::optional<internal::CreateBuffer> restoration_;
  std::atomic<bool> suspect_ = false;

  mutable std::mutex mutex_;
  Link link_;
  // Why a worker has refused to take it over.
  absl::Status lost_;
  // If it is suspect.
  absl::Status suspicion_;
  Cover overwritten_;
  std::vector<Alias> aliases_;
};

}  // namespace shunter::control
