// Shunter's C++ client. docs/clients.md is the guide.
//
// Client, Sequence, Submission and each Handle are references: copies share one object, and any
// thread may use them. None of them can be used in the child of a fork.
//
// Calls marked "local" need the daemon to be on this machine, and otherwise fail with
// FAILED_PRECONDITION. docs/sharing.md covers them.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shunter/types.h"

namespace shunter::client {

namespace internal {
struct Access;
class Connection;
struct Event;
struct Outcome;
struct Resource;
class States;
class Transport;
}  // namespace internal

// When a blocking call gives up. By default it waits for as long as the daemon is alive.
struct Patience {
  // The call then fails with DEADLINE_EXCEEDED.
  std::optional<std::chrono::nanoseconds> timeout;
  // Asked about every 50 ms, on the calling thread. Returning true ends the call with CANCELLED.
  std::function<bool()> interrupted;
};

// Makes an fd readable when a wait would end, for poll and event loops. The last copy closes it.
class Notice {
 public:
  int fd() const;

 private:
  friend struct internal::Access;
  explicit Notice(std::shared_ptr<internal::Event> event) : event_(std::move(event)) {}

  std::shared_ptr<internal::Event> event_;
};

// Something that the client owns in the daemon. Destroying the last copy releases it without
// blocking. Work already submitted keeps what it uses.
class Handle {
 public:
  // Releases it now, for every copy. Later uses fail with NOT_FOUND. It waits for any CUDA stream
  // that has yet to reach a call or signal that uses it.
  absl::Status Release(const Patience& patience = {}) const;

 protected:
  explicit Handle(std::shared_ptr<internal::Resource> resource) : resource_(std::move(resource)) {}
  internal::Resource& resource() const { return *resource_; }

 private:
  friend struct internal::Access;
  std::shared_ptr<internal::Resource> resource_;
};

// Bytes on a device. Transfers are not ordered with submissions: wait for those first. They
// do wait for the last Allocate of the buffer that has been submitted.
class Buffer : public Handle {
 public:
  const std::string& device() const;
  uint64_t size() const;
  absl::Status Write(std::span<const std::byte> from, uint64_t offset = 0,
                     const Patience& patience = {}) const;
  absl::Status Read(std::span<std::byte> to, uint64_t offset = 0,
                    const Patience& patience = {}) const;
  // A buffer that work could write when its worker died is suspect: reading it fails with DATA_LOSS
  // until all of it has been overwritten. This takes it as it is. See docs/faults.md.
  absl::Status Trust(const Patience& patience = {}) const;

  // Local. The buffer's own memory, which stays mapped while any copy of this object lives.
  absl::StatusOr<MappedMemory> Map(const Patience& patience = {}) const;
  // Local. The caller owns the fd, which keeps the memory alive and cannot be revoked.
  absl::StatusOr<ExportedMemory> Export(const Patience& patience = {}) const;
  // A token for one call of AcceptBuffer, good while this handle is.
  absl::StatusOr<std::string> Grant(const Patience& patience = {}) const;

 private:
  friend struct internal::Access;
  using Handle::Handle;
};

// A 64-bit value that starts at 0 and only rises. Queues on any device can wait on it and signal
// it.
class Timeline : public Handle {
 public:
  absl::Status Signal(uint64_t value, const Patience& patience = {}) const;
  // Fails every wait above the current value, now and later, with ABORTED and `reason`.
  absl::Status Fail(const std::string& reason, const Patience& patience = {}) const;
  // Returns the timeline's value once that is at least `value`, so waiting for 0 reads it. After a
  // timeout above zero, it spends up to a second asking what holds the value up, and says so.
  absl::StatusOr<uint64_t> Wait(uint64_t value, const Patience& patience = {}) const;
  // For a remote client, each takes a thread until it is readable or dropped.
  absl::StatusOr<Notice> Notify(uint64_t value, const Patience& patience = {}) const;

  // Local. Both return at once. The first signals once the stream's earlier work is over. The
  // second holds up its later work until Wait would return, so also if the timeline fails; call
  // Wait to tell which.
  absl::Status SignalFrom(const CudaStream& stream, uint64_t value,
                          const Patience& patience = {}) const;
  absl::Status WaitOn(const CudaStream& stream, uint64_t value,
                      const Patience& patience = {}) const;

  // A token for one call of AcceptTimeline, good while this handle is. The timeline fails if a
  // client that may signal it closes or dies while it holds it.
  absl::StatusOr<std::string> Grant(bool may_signal, const Patience& patience = {}) const;

 private:
  friend struct internal::Access;
  using Handle::Handle;
};

// An open file that work on one device can read or write. See docs/host-calls.md.
class File : public Handle {
 private:
  friend struct internal::Access;
  using Handle::Handle;
};

// A function of this process that programs on one device can call. See docs/host-calls.md.
class Callback : public Handle {
 private:
  friend struct internal::Access;
  using Handle::Handle;
};

// If it fails or throws, the submission fails with ABORTED and the message.
using HostFunction = std::function<absl::Status(const HostCall&)>;

// A file or a callback, under the name that a program knows it by.
struct Attachment {
  std::string name;
  std::variant<File, Callback> handle;
};

// A dense, row-major tensor in a buffer. An output may leave out its type and shape.
struct Binding {
  std::string name;
  Buffer buffer;
  uint64_t offset = 0;
  DataType type = DataType::kUnspecified;
  std::vector<int64_t> shape;
};

struct Call {
  // A module's name or id.
  std::string module;
  // May be empty if the module has one entry point, or one named "forward".
  std::string entry_point;
  std::vector<Binding> inputs;
  // States are among them.
  std::vector<Binding> outputs;
  std::vector<Attachment> attachments;
};

struct Copy {
  Buffer source;
  uint64_t source_offset = 0;
  Buffer destination;
  uint64_t destination_offset = 0;
  uint64_t size = 0;
};

struct Fill {
  Buffer buffer;
  uint64_t offset = 0;
  uint64_t size = 0;
  uint8_t byte = 0;
};

// Gives a pooled buffer memory, which holds zeros. If that fails, so does later work on the buffer.
struct Allocate {
  Buffer buffer;
};

// Takes a pooled buffer's memory back. It can be allocated again.
struct Free {
  Buffer buffer;
};

// Between `position` in a file and `offset` in a buffer. A read fails if the file ends first.
struct FileTransfer {
  enum class Direction { kRead, kWrite };

  Direction direction = Direction::kRead;
  File file;
  uint64_t position = 0;
  Buffer buffer;
  uint64_t offset = 0;
  uint64_t size = 0;
};

struct TimelinePoint {
  Timeline timeline;
  uint64_t value = 0;
};

// Waits, then an operation, then signals. If it does not succeed, its signals fail with the cause.
struct Work {
  std::vector<TimelinePoint> waits;
  // With none, it only passes its waits on to its signals.
  std::variant<std::monostate, Call, Copy, Fill, Allocate, Free, FileTransfer> operation;
  std::vector<TimelinePoint> signals;
  // It fails with DEADLINE_EXCEEDED unless the device gets it within this time.
  std::optional<std::chrono::nanoseconds> timeout;
};

// Work on its way. Dropping it leaves the work running and discards its outcome.
class Submission {
 public:
  bool done() const;
  // The work's outcome. Giving up does not cancel the work, and leaves done() false. After a
  // timeout above zero, it spends up to a second asking what holds the work up, and says so.
  absl::Status Wait(const Patience& patience = {}) const;
  absl::StatusOr<Notice> Notify() const;
  // Returns at once. Work that the device already has runs to its end.
  void Cancel() const;

 private:
  friend struct internal::Access;
  Submission(std::shared_ptr<internal::Connection> connection,
             std::shared_ptr<internal::Transport> transport,
             std::shared_ptr<internal::Outcome> outcome)
      : connection_(std::move(connection)),
        transport_(std::move(transport)),
        outcome_(std::move(outcome)) {}

  std::shared_ptr<internal::Connection> connection_;
  std::shared_ptr<internal::Transport> transport_;
  std::shared_ptr<internal::Outcome> outcome_;
};

// Runs work on one device, in the order submitted.
class Queue : public Handle {
 public:
  // Never waits for the device. Every error is reported by the Submission.
  Submission Submit(const Work& work) const;

 private:
  friend struct internal::Access;
  using Handle::Handle;
};

struct QueueOptions {
  // From -100 to 100; higher goes first.
  int32_t priority = 0;
  DebugMode debug = DebugMode::kNone;
  // Each submission fails with DEADLINE_EXCEEDED, without starting, once it cannot be expected to
  // end within this time of its arrival.
  std::optional<std::chrono::nanoseconds> deadline;
};

struct LoadOptions {
  // Publishes the module to every client until it is unloaded. With no name, this client holds the
  // module, and calls it by its id.
  std::string name;
  // Where to put it now; empty as in Invocation. Other devices take it on first use.
  std::string device;
};

// The state that a module's calls leave for each other. It starts as zeros, on the device of the
// first call that has any, and is freed with the last copy. The calls run one at a time, and
// fail with NOT_FOUND for any other module than that call's, as when its name has passed on.
class Sequence {
 public:
  Sequence();

  // Frees the state once the calls made so far are over. Later ones fail with FAILED_PRECONDITION.
  void End() const;

 private:
  friend struct internal::Access;
  std::shared_ptr<internal::States> states_;
};

struct Invocation {
  // As in Call.
  std::string module;
  std::string entry_point;
  // Empty lets the daemon choose, by where the module and the inputs are and by load. A sequence
  // or an attachment chooses first.
  std::string device;
  std::vector<TensorView> inputs;
  std::vector<Attachment> attachments;
  // Without one, any state starts as zeros and is not kept.
  std::optional<Sequence> sequence;
  // As a queue's.
  int32_t priority = 0;
};

// How a client and a daemon know each other. What is left empty comes from $SHUNTER_TOKEN,
// $SHUNTER_CA, $SHUNTER_CERTIFICATE and $SHUNTER_KEY. The files are in PEM.
struct Credentials {
  // Without `ca`, it is sent only to loopback or a Unix socket.
  std::string token;
  // The authority that has signed the daemon's certificate. It turns TLS on, but for a Unix socket.
  std::filesystem::path ca;
  // For mutual TLS.
  std::filesystem::path certificate;
  std::filesystem::path key;
};

// A connection to a daemon. It stays open until Close, or until it and all that it made are gone.
class Client {
 public:
  // `address` is HOST:PORT or unix:PATH. Empty means $SHUNTER_ADDRESS, or else 127.0.0.1:8001.
  // UNAVAILABLE if no daemon answers; the timeout defaults to 10 s.
  static absl::StatusOr<Client> Connect(const std::string& address = "",
                                        const Patience& patience = {},
                                        const Credentials& credentials = {});

  // Cancels calls in progress and unissued work, and releases all that the client owns. Later calls
  // fail with FAILED_PRECONDITION.
  void Close() const;

  // Whether it shares memory with the daemon.
  bool local() const;

  absl::StatusOr<DeviceList> ListDevices(const Patience& patience = {}) const;

  absl::StatusOr<ModuleInfo> LoadModule(const std::filesystem::path& file,
                                        const LoadOptions& options = {},
                                        const Patience& patience = {}) const;
  // `module` is a name or an id.
  absl::StatusOr<ModuleInfo> GetModule(const std::string& module,
                                       const Patience& patience = {}) const;
  absl::StatusOr<std::vector<ModuleInfo>> ListModules(const Patience& patience = {}) const;
  // Drops a name, or this client's hold on an id. Work already submitted still runs, so this, like
  // a load with a name, waits for CUDA streams to reach their calls.
  absl::Status UnloadModule(const std::string& module, const Patience& patience = {}) const;

  // Runs an entry point and returns its outputs in the signature's order; if another client has
  // replaced the module, go by their names. Inputs and outputs may each total 1 GiB; larger tensors
  // go in buffers. States are left out, and an output that has a length is cut to it. The call is
  // dropped once it cannot be expected to end within the timeout. One with no sequence and no host
  // effects is made again if something else kills its worker.
  absl::StatusOr<std::vector<Tensor>> Invoke(const Invocation& invocation,
                                             const Patience& patience = {}) const;

  // Local. As Invoke, for tensors in the memory of the stream's GPU. It returns at once: the call
  // starts after the stream's earlier work, and its later work waits for the call to end. Only the
  // Submission tells whether it succeeded. `outputs` are as Resolve lists them. Tensors in mapped
  // buffers are used in place, and the rest are copied on the device. No length is known when it
  // returns, so the caller gets every row; Resolve says which outputs hold the counts. If another
  // client has replaced the module with one that needs other bindings or has other lengths, the
  // call fails without running, and the next Resolve gives the new module.
  absl::StatusOr<Submission> InvokeOn(const CudaStream& stream, const Invocation& invocation,
                                      std::span<const std::span<std::byte>> outputs,
                                      const Patience& patience = {}) const;
  // The inputs' data is not looked at.
  absl::StatusOr<Resolution> Resolve(const CudaStream& stream, const Invocation& invocation,
                                     const Patience& patience = {}) const;

  // As above, for Invoke.
  absl::StatusOr<Resolution> Resolve(const Invocation& invocation,
                                     const Patience& patience = {}) const;

  // New buffers hold zeros.
  absl::StatusOr<Buffer> CreateBuffer(const std::string& device, uint64_t size,
                                      const Patience& patience = {}) const;
  // It has memory only from an Allocate to a Free. That memory may move, and so cannot be mapped or
  // exported.
  absl::StatusOr<Buffer> CreatePooledBuffer(const std::string& device, uint64_t size,
                                            const Patience& patience = {}) const;
  // Local. Host memory that the device can reach. For a GPU it is pinned, and so is the fastest
  // source and destination for a Copy.
  absl::StatusOr<Buffer> CreateHostBuffer(const std::string& device, uint64_t size,
                                          const Patience& patience = {}) const;
  // Local. `fd` is a memfd sealed with F_SEAL_SHRINK, or a CUDA allocation on that device exported
  // as a POSIX fd. The caller keeps it.
  absl::StatusOr<Buffer> ImportBuffer(const std::string& device, int fd, uint64_t size,
                                      const Patience& patience = {}) const;
  absl::StatusOr<Buffer> AcceptBuffer(const std::string& token,
                                      const Patience& patience = {}) const;
  absl::StatusOr<Timeline> AcceptTimeline(const std::string& token,
                                          const Patience& patience = {}) const;
  absl::StatusOr<Timeline> CreateTimeline(const Patience& patience = {}) const;
  // `priority` is from -100 to 100; higher goes first.
  absl::StatusOr<Queue> CreateQueue(const std::string& device, int32_t priority = 0,
                                    const Patience& patience = {}) const;
  absl::StatusOr<Queue> CreateQueue(const std::string& device, int32_t priority, DebugMode debug,
                                    const Patience& patience = {}) const;
  absl::StatusOr<Queue> CreateQueue(const std::string& device, const QueueOptions& options,
                                    const Patience& patience = {}) const;

  // Local. `fd` is a regular file, a memfd or a block device, not opened for appending. The caller
  // keeps it, and its position is neither used nor moved.
  absl::StatusOr<File> ImportFile(const std::string& device, int fd,
                                  const Patience& patience = {}) const;
  // Local. The function gets a thread, which calls it, one call at a time, and destroys it once the
  // handle is released and no work uses it. Neither Release nor Close waits for that, so it should
  // own what it refers to. It may use the client.
  absl::StatusOr<Callback> CreateCallback(const std::string& device, HostFunction function,
                                          const Patience& patience = {}) const;

  // Records what every device does for `duration`, and returns that in Chrome's JSON trace format.
  // `begun`, if given, is called on this thread once recording has begun.
  absl::StatusOr<std::string> Trace(std::chrono::milliseconds duration,
                                    const std::function<void()>& begun = {},
                                    const Patience& patience = {}) const;

  // The devices, queues, clients and models as they are now, in the JSON of docs/monitoring.md.
  absl::StatusOr<std::string> GetOverview(const Patience& patience = {}) const;

 private:
  friend struct internal::Access;
  explicit Client(std::shared_ptr<internal::Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace shunter::client
