#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "clients/cpp/connection.h"
#include "clients/cpp/encoding.h"
#include "clients/cpp/replicas.h"
#include "clients/cpp/resolved.h"
#include "clients/cpp/sequence.h"

namespace shunter::client::internal {

// Memory mapped into this process. `cuda_device` is negative for host memory.
struct Mapped {
  std::shared_ptr<std::byte> memory;
  int cuda_device = -1;
};

absl::StatusOr<LocalSocket::Answer> ExportBuffer(Connection& connection, uint64_t handle,
                                                 const Patience& patience);
absl::StatusOr<Mapped> MapBuffer(Connection& connection, uint64_t handle, const Patience& patience);

// The calls that keep a local client's tensors out of gRPC, and those that its Invoke cannot make.
// Where one gives nothing, it has done nothing, and gRPC is to make the call, and to say what is
// wrong with it if anything is. Thread-safe.
class DirectCalls {
 public:
  explicit DirectCalls(Connection& connection) : connection_(connection) {}

  // Mapped buffers, which calls use in place.
  void Remember(const std::shared_ptr<Resource>& buffer);
  void Forget(const std::byte* memory);

  // Remembered, since it is asked before every call.
  absl::StatusOr<std::shared_ptr<const Resolved>> Resolve(const Invocation& invocation,
                                                          const std::string& device,
                                                          const Patience& patience);
  void ForgetResolutions();

  // In invoke.cc. It uses gRPC if it must.
  absl::StatusOr<std::vector<Tensor>> Invoke(const std::shared_ptr<Connection>& connection,
                                             const Invocation& invocation,
                                             const Patience& patience);

  // In transfer.cc. Between a buffer, at `offset`, and `host`.
  std::optional<absl::Status> Transfer(const Resource& buffer, uint64_t offset,
                                       std::span<std::byte> host, bool to_buffer,
                                       const Patience& patience);

  // In stream_call.cc.
  absl::StatusOr<std::string> DeviceOf(int cuda_device, const Patience& patience);
  absl::StatusOr<Submission> InvokeOn(const std::shared_ptr<Connection>& connection,
                                      const CudaStream& stream, const Invocation& invocation,
                                      std::span<const std::span<std::byte>> outputs,
                                      const Patience& patience);

  void DropIdleBlocks();

 private:
  // A buffer of the library's own, mapped here. It is dropped with the worker that `ring` leads to.
  struct Block {
    ~Block() { connection.ReleaseLater(handle); }

    Connection& connection;
    std::shared_ptr<Transport> ring;
    uint64_t handle = 0;
    uint64_t size = 0;
    std::shared_ptr<std::byte> memory;
  };

  // One call's tensors: each in a mapped buffer already, or else at an offset in a block.
  struct Placement {
    struct Copy {
      std::span<std::byte> callers;
      uint64_t offset = 0;
    };

    // Adds the sequence's states to the outputs, or else new ones.
    absl::Status BindStates(const std::shared_ptr<Connection>& connection,
                            const Invocation& invocation, const Resolved& resolved,
                            const std::string& device, const Patience& patience);
    // For host memory.
    void CopyIn(std::byte* block) const;
    void CopyOut(const std::byte* block) const;
    // Puts the block's handle into the tensors that lack one, and gives the call's record.
    std::string& Encode(const Invocation& invocation, uint64_t block);

    // The pinned reference that the call is sent with. It is the Resolved's.
    const std::string* module = nullptr;
    BoundTensors inputs, outputs;
    absl::InlinedVector<Copy, 4> copies_in, copies_out;
    // All that the call names, but for the block.
    absl::InlinedVector<std::shared_ptr<Resource>, 4> used;
    // Zero if it has a queue of its own.
    uint64_t queue = 0;
    uint64_t block_size = 0;
    // Zero if it has none.
    uint64_t deadline_microseconds = 0;
    // It has failed with its worker's death, for which it is not blamed.
    bool bystander = false;
  };

  struct StreamState {
    // Held while a call is put on the stream.
    std::mutex mutex;
    std::shared_ptr<Block> block;
  };

  // As Resolve. With `may_be_unsized`, sizes that only a call can tell are no failure.
  absl::StatusOr<std::shared_ptr<const Resolved>> Recall(const Invocation& invocation,
                                                         const std::string& device,
                                                         bool may_be_unsized,
                                                         const Patience& patience);
  absl::StatusOr<std::shared_ptr<const Resolved>> Ask(const Invocation& invocation,
                                                      const std::string& device,
                                                      const Patience& patience);
  // Takes what gRPC has returned. An ONNX model may declare other shapes than it makes, and such a
  // call then keeps to gRPC.
  void CheckResolution(const Invocation& invocation, std::span<const Tensor> outputs);

  // `found` is what it has resolved, if it got so far.
  std::optional<absl::StatusOr<std::vector<Tensor>>> InvokeDirectly(
      const std::shared_ptr<Connection>& connection, const Invocation& invocation,
      const Patience& patience, std::shared_ptr<const Resolved>& found);
  absl::StatusOr<std::vector<Tensor>> InvokeByRpc(const Invocation& invocation,
                                                  const std::string& module,
                                                  const Patience& patience);

  // `cuda_device` is where the caller's memory is; negative for the host.
  absl::StatusOr<Placement> Place(const Invocation& invocation, const Resolved& resolution,
                                  const std::string& device,
                                  std::span<const std::span<std::byte>> outputs, int cuda_device);
  std::shared_ptr<Resource> FindMapped(std::span<const std::byte> bytes);

  absl::Status RunInBlock(const Invocation& invocation, Placement& placement,
                          std::unique_ptr<Block> block, const Patience& patience);
  static absl::Status RunInBuffer(const std::shared_ptr<Connection>& connection,
                                  const Invocation& invocation, Placement& placement,
                                  const Patience& patience);

  static absl::Status TransferThrough(const Block& block, uint64_t buffer, uint64_t offset,
                                      std::span<std::byte> host, bool to_buffer,
                                      const Patience& patience);

  // Host memory that the worker has pinned. One that work may still use is dropped, not returned.
  absl::StatusOr<std::unique_ptr<Block>> TakeBlock(const std::string& device, uint64_t size,
                                                   const Patience& patience);
  void ReturnBlock(std::unique_ptr<Block> block);

  absl::StatusOr<std::shared_ptr<Block>> CreateDeviceBlock(const std::string& device, uint64_t size,
                                                           const Patience& patience);
  std::shared_ptr<StreamState> StateOf(uint64_t stream);

  Connection& connection_;
  Replicas replicas_;
  std::mutex mutex_;
  std::map<const std::byte*, std::weak_ptr<Resource>> mapped_;
  absl::flat_hash_map<std::string, std::shared_ptr<const Resolved>> resolutions_;
  std::map<int, std::string> devices_;
  // The most recently used last.
  std::deque<std::unique_ptr<Block>> idle_;
  uint64_t idle_bytes_ = 0;
  std::map<uint64_t, std::shared_ptr<StreamState>> streams_;
};

// The device that an invocation names, or else its sequence's or an attachment's. It may be empty.
absl::StatusOr<std::string> DeviceFor(const Invocation& invocation);

// Everything of an invocation but the inputs' data.
absl::StatusOr<v1::InvokeRequest> Describe(const Invocation& invocation);
std::vector<Tensor> TakeOutputs(v1::InvokeResponse& response);

}  // namespace shunter::client::internal
