#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/control/device.h"

namespace shunter::control {

// A client's buffer. The worker lets its memory go after this is destroyed and the work that uses
// it has finished. Thread-safe.
class Buffer : public std::enable_shared_from_this<Buffer> {
 public:
  using Created = std::function<void(absl::StatusOr<std::shared_ptr<Buffer>>)>;

  static void Create(const Link& link, uint64_t handle, uint64_t size, const Created& created);

  Buffer(Link link, uint64_t handle, uint64_t size);
  ~Buffer();

  // OK if work on `worker` can use it.
  absl::Status CheckOn(const Worker& worker) const;

  // Also fails if the buffer went with its worker.
  absl::Status CheckRange(uint64_t offset, uint64_t size) const;

  // Copies through staging, on the copy lane. `bytes` stays valid until `done`.
  void Write(uint64_t offset, std::string_view bytes, Done done);
  void Read(uint64_t offset, uint64_t size, std::string& bytes, Done done);

 private:
  absl::Status CheckAlive() const;
  // Copies between `offset` here and the start of a block.
  void Copy(const Staging::Lease& block, bool to_block, uint64_t offset, uint64_t size,
            const Done& done);

  const Link link_;
  const uint64_t handle_;
  const uint64_t size_;
};

}  // namespace shunter::control
