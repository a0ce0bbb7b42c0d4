#pragma once

#include <thread>

#include "clients/cpp/channel.h"
#include "clients/cpp/transport.h"

namespace shunter::client::internal {

// The transport over gRPC: one Submit call. One thread reads completions; another writes all the
// steps that gathered during its last write as one message.
//
// A session has one even if its work goes through rings, for its releases. Its reader also answers
// the daemon's pings, and is the first to hear of the daemon's end.
class SubmitStream final : public Transport {
 public:
  // `ended` is called with the cause, from the reader's thread.
  SubmitStream(Channel& channel, const std::string& session,
               std::function<void(const absl::Status&)> ended);
  ~SubmitStream() override { Close(); }

  void Release(uint64_t handle);
  void Close();

 private:
  using Stream = grpc::ClientReaderWriter<v1::SubmitRequest, v1::SubmitResponse>;

  void Send(std::string_view record) override;
  absl::Status ReadCompletions();
  void WriteSteps(Stream& stream);

  Channel& channel_;
  const std::string session_;
  grpc::ClientContext context_;
  std::once_flag closing_;

  std::condition_variable writable_;
  std::deque<std::string> unwritten_;
  bool reading_ = true;
  std::thread reader_;
};

}  // namespace shunter::client::internal
