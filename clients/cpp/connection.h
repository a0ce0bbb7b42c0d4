// What a Client and its handles share: the channel, and the session once something needs one.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "clients/cpp/channel.h"
#include "clients/cpp/deferrals.h"
#include "clients/cpp/local_link.h"
#include "clients/cpp/submit_stream.h"

namespace shunter::client::internal {

// Buffers and module files travel in pieces of this size.
inline constexpr size_t kChunkBytes = 1 << 20;

class DirectCalls;

// Thread-safe.
class Connection {
 public:
  // In the child of a fork, the result is never destroyed.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& address,
                                                          const Credentials& credentials);

  Connection(std::shared_ptr<grpc::Channel> channel, const std::string& address);
  ~Connection();

  Channel& channel() { return channel_; }

  // Opens the session unless it is open, and returns its secret.
  absl::StatusOr<std::string> OpenSession();
  // Empty if no session is open.
  std::string session();

  // Null unless the session is open and the daemon is on this machine.
  LocalLink* local() const { return local_.load(); }
  // Opens the session if that could help. Fails if the result would be null.
  absl::StatusOr<LocalLink*> RequireLocal();
  DirectCalls& direct() { return *direct_; }
  Deferrals& deferrals() { return deferrals_; }

  // These need an open session, which any Resource implies. A transport that cannot be had is given
  // as one that has ended.
  std::shared_ptr<Transport> TransportTo(const std::string& device);
  // Releases a handle after the submissions made so far, without blocking.
  void ReleaseLater(uint64_t handle);

  // Each returns the new handle.
  absl::StatusOr<uint64_t> CreateBuffer(const std::string& device, uint64_t size,
                                        const Patience& patience, bool pooled = false);
  absl::StatusOr<uint64_t> ImportBuffer(const std::string& device, int fd, uint64_t size,
                                        bool staging, const Patience& patience);
  absl::StatusOr<uint64_t> ImportBuffer(const local::v1::ImportBuffer& import, int fd,
                                        const Patience& patience);
  absl::StatusOr<uint64_t> ImportFile(const std::string& device, local::v1::ImportFile::Kind kind,
                                      int fd, const Patience& patience);
  absl::StatusOr<uint64_t> CreateQueue(const std::string& device, const QueueOptions& options,
                                       const Patience& patience);

  // Returns once the daemon has seen every earlier submission, so that a call which takes away
  // `handle`, or Deferrals::kModules, cannot overtake them.
  absl::Status Flush(uint64_t handle, const Patience& patience);

  void Close();

 private:
  struct Fence {
    std::shared_ptr<Transport> ring;
    std::shared_ptr<Outcome> outcome;
  };

  // One for each ring that has unfinished work.
  std::vector<Fence> SendFences();
  absl::StatusOr<uint64_t> Import(const local::v1::Request& request, int fd,
                                  const Patience& patience);
  absl::Status FlushStream(const Patience& patience);

  Channel channel_;
  const std::string address_;
  const bool may_be_local_;

  std::mutex mutex_;
  std::string session_;
  // The session lasts as long as this call.
  std::unique_ptr<Rpc> session_call_;
  std::unique_ptr<grpc::ClientAsyncReader<v1::SessionEvent>> session_events_;
  absl::StatusOr<std::unique_ptr<LocalLink>> link_;
  std::atomic<LocalLink*> local_ = nullptr;
  std::shared_ptr<SubmitStream> stream_;
  // A device that has had a queue; empty if none has.
  std::string queue_device_;
  Deferrals deferrals_;
  std::unique_ptr<DirectCalls> direct_;
};

// What a Handle refers to.
struct Resource {
  Resource(std::shared_ptr<Connection> connection, uint64_t handle, std::string device = "",
           uint64_t size = 0)
      : connection(std::move(connection)), handle(handle), device(std::move(device)), size(size) {}
  ~Resource();

  const std::shared_ptr<Connection> connection;
  const uint64_t handle;
  const std::string device;
  const uint64_t size;
  std::atomic<bool> released = false;
  // For a timeline: whether this handle may signal it, and whether a stream has, through the local
  // socket.
  bool may_signal = true;
  std::atomic<bool> settling = false;
  // For a buffer. A pooled one has the last Allocate that was submitted.
  bool pooled = false;
  std::mutex allocation_mutex;
  std::shared_ptr<Transport> allocation_transport;
  std::shared_ptr<Outcome> allocation;

  // Guards what follows, each of which is set once.
  std::timed_mutex mutex;
  // For a buffer that has been mapped.
  std::shared_ptr<std::byte> memory;
  int cuda_device = -1;
  // For a timeline that has been waited on.
  TimelineView::Slot slot;
};

// What the library's own files may do with the public classes.
struct Access {
  static const std::shared_ptr<Resource>& Of(const Handle& handle) { return handle.resource_; }
  static const std::shared_ptr<Connection>& Of(const Client& client) { return client.connection_; }
  static const std::shared_ptr<States>& Of(const Sequence& sequence) { return sequence.states_; }
  static const std::shared_ptr<Resource>& Of(const Attachment& attachment) {
    if (const File* file = std::get_if<File>(&attachment.handle)) return Of(*file);
    return Of(std::get<client::Callback>(attachment.handle));
  }
  template <typename T, typename... Arguments>
  static T Make(Arguments&&... arguments) {
    return T(std::forward<Arguments>(arguments)...);
  }
};

// A request that presents the session.
template <typename Request>
Request RequestFor(const Resource& resource) {
  Request request;
  request.set_session(resource.connection->session());
  return request;
}

}  // namespace shunter::client::internal
