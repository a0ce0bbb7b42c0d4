// The gRPC channel to a daemon, and blocking calls on it that can be interrupted.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>

#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>

#include "base/clock.h"
#include "clients/cpp/fork.h"
#include "clients/cpp/patience.h"
#include "shunter/client.h"
#include "shunter/v1/shunter.grpc.pb.h"

namespace shunter::client::internal {

using Stub = v1::Shunter::Stub;

inline constexpr int kMaxMessageBytes = 1 << 30;

absl::Status ClosedError();

// A gRPC channel with a connection of its own. `address` is HOST:PORT or unix:PATH.
absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenGrpcChannel(const std::string& address,
                                                               const Credentials& credentials = {});

// Thread-safe.
class Channel {
 public:
  Channel(std::shared_ptr<grpc::Channel> channel, std::string address);

  Stub& stub() { return stub_; }

  // Says so where a call failed because the daemon cannot be reached.
  absl::Status Translate(const grpc::Status& status);

  // Cancels every Rpc, now and later.
  void Close();
  bool closed();

  // `method` is one of the stub's Async methods.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Unary(std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (
                                     Stub::*method)(grpc::ClientContext*, const Request&,
                                                    grpc::CompletionQueue*),
                                 const Request& request, const Patience& patience);

 private:
  friend class Rpc;

  const std::shared_ptr<grpc::Channel> channel_;
  const std::string address_;
  Stub stub_;

  std::mutex mutex_;
  bool closed_ = false;
  std::unordered_set<grpc::ClientContext*> calls_;
};

// One call, driven by the calling thread: start an operation with tag(), then Await it. gRPC's own
// blocking calls would do, but they cannot stop to ask Patience::interrupted.
class Rpc {
 public:
  Rpc(Channel& channel, const Patience& patience);
  Rpc(const Rpc&) = delete;
  Rpc& operator=(const Rpc&) = delete;
  ~Rpc();

  grpc::ClientContext* context() { return &context_; }
  grpc::CompletionQueue* queue() { return &queue_; }
  void* tag() { return this; }

  // False if the stream has ended.
  bool Await();

  // `result` is the response, for a unary call, and nothing for a stream.
  template <typename Stream, typename... Result>
  absl::Status Finish(Stream& stream, Result*... result) {
    grpc::Status status;
    stream.Finish(result..., &status, tag());
    Await();
    return Conclude(status);
  }

 private:
  absl::Status Conclude(const grpc::Status& status);

  Channel& channel_;
  std::function<bool()> interrupted_;
  bool gave_up_ = false;
  Time next_question_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
};

template <typename Request, typename Response>
absl::StatusOr<Response> Channel::Unary(std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (
                                            Stub::*method)(grpc::ClientContext*, const Request&,
                                                           grpc::CompletionQueue*),
                                        const Request& request, const Patience& patience) {
  RETURN_IF_ERROR(CheckNotForked());
  Rpc rpc(*this, patience);
  Response response;
  const auto reader = (stub_.*method)(rpc.context(), request, rpc.queue());
  if (absl::Status status = rpc.Finish(*reader, &response); !status.ok()) return status;
  return response;
}

}  // namespace shunter::client::internal
