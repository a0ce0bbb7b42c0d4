// What a Client and its handles share: the channel, and the session once something needs one.
#pragma once

#include <atomic>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "clients/cpp/channel.h"
#include "clients/cpp/submit_stream.h"

namespace shunter::client::internal {

// Buffers and module files travel in pieces of this size.
inline constexpr size_t kChunkBytes = 1 << 20;

// The daemon cannot parse a message that holds other text than UTF-8, and so could not say why.
absl::Status CheckText(std::initializer_list<std::string_view> texts);

// Thread-safe.
class Connection {
 public:
  Connection(std::shared_ptr<grpc::Channel> channel, std::string address)
      : channel_(std::move(channel), std::move(address)) {}
  ~Connection() { Close(); }

  Channel& channel() { return channel_; }

  // Opens the session unless it is open, and returns its secret.
  absl::StatusOr<std::string> OpenSession();
  // Empty if no session is open.
  std::string session();
  // Needs an open session, which any Resource implies.
  SubmitStream& submissions() { return *submissions_; }

  // Returns the new queue's handle.
  absl::StatusOr<uint64_t> CreateQueue(const std::string& device, int32_t priority,
                                       const Patience& patience);

  // Returns once the daemon has seen every earlier submission, so that a call which takes away
  // something they use cannot overtake them.
  absl::Status Flush(const Patience& patience);

  void Close();

 private:
  Channel channel_;

  std::mutex mutex_;
  std::string session_;
  // The session lasts as long as this call.
  std::unique_ptr<Rpc> session_call_;
  std::unique_ptr<grpc::ClientAsyncReader<v1::SessionEvent>> session_events_;
  std::unique_ptr<SubmitStream> submissions_;
  // A device that has had a queue; empty if none has.
  std::string queue_device_;
};

// A buffer, a timeline or a queue.
struct Resource {
  Resource(std::shared_ptr<Connection> connection, uint64_t handle, uint64_t size = 0)
      : connection(std::move(connection)), handle(handle), size(size) {}
  ~Resource() {
    if (!released) connection->submissions().Release(handle);
  }

  const std::shared_ptr<Connection> connection;
  const uint64_t handle;
  const uint64_t size;
  std::atomic<bool> released = false;
};

}  // namespace shunter::client::internal
