// Buffers, timelines, queues and submissions.

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/connection.h"
#include "shunter/client.h"

namespace shunter::client {
namespace {

using internal::CheckText;
using internal::Stub;

template <typename Request>
Request RequestFor(const internal::Resource& resource) {
  Request request;
  request.set_session(resource.connection->session());
  return request;
}

// A name that cannot be sent would break the stream. Quoted, it is refused like any unknown name,
// which also fails the submission's signals.
std::string Sendable(const std::string& name) {
  return CheckText({name}).ok() ? name : Quote(name);
}

// The daemon would notice only at the chunk that overruns, with the earlier ones already written.
absl::Status CheckRange(uint64_t offset, uint64_t size, uint64_t buffer_size) {
  if (offset <= buffer_size && size <= buffer_size - offset) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat(size, " bytes at offset ", offset,
                                            " do not fit in a buffer of ", buffer_size, " bytes"));
}

}  // namespace

absl::Status Handle::Release(const Patience& patience) const {
  internal::Connection& connection = *resource_->connection;
  RETURN_IF_ERROR(connection.Flush(patience));
  auto request = RequestFor<v1::ReleaseRequest>(*resource_);
  request.set_handle(resource_->handle);
  RETURN_IF_ERROR(connection.channel().Unary(&Stub::AsyncRelease, request, patience).status());
  resource_->released = true;
  return absl::OkStatus();
}

uint64_t Buffer::size() const { return resource().size; }

absl::Status Buffer::Write(std::span<const std::byte> from, uint64_t offset,
                           const Patience& patience) const {
  RETURN_IF_ERROR(CheckRange(offset, from.size(), size()));
  auto request = RequestFor<v1::UploadRequest>(resource());
  request.set_buffer(resource().handle);
  request.set_offset(offset);

  internal::Channel& channel = resource().connection->channel();
  internal::Rpc rpc(channel, patience);
  v1::UploadResponse response;
  const auto stream = channel.stub().AsyncUpload(rpc.context(), &response, rpc.queue(), rpc.tag());
  for (bool open = rpc.Await(); open; request.Clear()) {
    const size_t size = std::min(from.size(), internal::kChunkBytes);
    request.mutable_data()->assign(reinterpret_cast<const char*>(from.data()), size);
    from = from.subspan(size);
    stream->Write(request,
                  from.empty() ? grpc::WriteOptions().set_last_message() : grpc::WriteOptions(),
                  rpc.tag());
    open = rpc.Await() && !from.empty();
  }
  return rpc.Finish(*stream);
}

absl::Status Buffer::Read(std::span<std::byte> to, uint64_t offset,
                          const Patience& patience) const {
  auto request = RequestFor<v1::DownloadRequest>(resource());
  request.set_buffer(resource().handle);
  request.set_offset(offset);
  request.set_size(to.size());

  internal::Channel& channel = resource().connection->channel();
  internal::Rpc rpc(channel, patience);
  const auto stream = channel.stub().AsyncDownload(rpc.context(), request, rpc.queue(), rpc.tag());
  uint64_t received = 0;
  v1::DownloadResponse response;
  const auto next = [&] {
    stream->Read(&response, rpc.tag());
    return rpc.Await();
  };
  for (bool open = rpc.Await() && next(); open; open = next()) {
    const std::string& data = response.data();
    if (received + data.size() <= to.size() && !data.empty()) {
      std::memcpy(&to[received], data.data(), data.size());
    }
    received += data.size();
  }
  RETURN_IF_ERROR(rpc.Finish(*stream));
  if (received == to.size()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("asked for ", to.size(), " bytes and got ", received));
}

absl::Status Timeline::Signal(uint64_t value, const Patience& patience) const {
  auto request = RequestFor<v1::SignalTimelineRequest>(resource());
  request.set_timeline(resource().handle);
  request.set_value(value);
  internal::Channel& channel = resource().connection->channel();
  return channel.Unary(&Stub::AsyncSignalTimeline, request, patience).status();
}

absl::Status Timeline::Fail(const std::string& reason, const Patience& patience) const {
  RETURN_IF_ERROR(CheckText({reason}));
  auto request = RequestFor<v1::SignalTimelineRequest>(resource());
  request.set_timeline(resource().handle);
  request.set_failure(reason);
  internal::Channel& channel = resource().connection->channel();
  return channel.Unary(&Stub::AsyncSignalTimeline, request, patience).status();
}

absl::StatusOr<uint64_t> Timeline::Wait(uint64_t value, const Patience& patience) const {
  auto request = RequestFor<v1::WaitTimelineRequest>(resource());
  request.set_timeline(resource().handle);
  request.set_value(value);
  const auto response =
      resource().connection->channel().Unary(&Stub::AsyncWaitTimeline, request, patience);
  if (response.ok()) return response->value();
  return WithContext(response.status(), absl::StrCat("waiting for timeline value ", value));
}

Submission Queue::Submit(const Work& work) const {
  const std::shared_ptr<internal::Connection>& connection = resource().connection;
  const auto handle = [](const Handle& of) { return of.resource_->handle; };
  const auto add_points = [&](const std::vector<TimelinePoint>& points, auto& to) {
    for (const TimelinePoint& point : points) {
      v1::TimelinePoint& added = *to.Add();
      added.set_timeline(handle(point.timeline));
      added.set_value(point.value);
    }
  };
  const auto add_bindings = [&](const std::vector<Binding>& bindings, auto& to) {
    for (const Binding& binding : bindings) {
      v1::Binding& added = *to.Add();
      added.set_name(Sendable(binding.name));
      added.set_buffer(handle(binding.buffer));
      added.set_offset(binding.offset);
      added.set_type(static_cast<v1::DataType>(binding.type));
      added.mutable_shape()->Add(binding.shape.begin(), binding.shape.end());
    }
  };

  v1::Submission submission;
  submission.set_queue(resource().handle);
  add_points(work.waits, *submission.mutable_waits());
  add_points(work.signals, *submission.mutable_signals());
  if (work.timeout) {
    // Zero would mean no limit.
    const auto timeout =
        std::chrono::ceil<std::chrono::microseconds>(internal::Bounded(*work.timeout));
    submission.set_timeout_microseconds(std::max<int64_t>(timeout.count(), 1));
  }

  if (const Call* call = std::get_if<Call>(&work.operation)) {
    v1::Call& to = *submission.mutable_call();
    to.set_module(Sendable(call->module));
    to.set_entry_point(Sendable(call->entry_point));
    add_bindings(call->inputs, *to.mutable_inputs());
    add_bindings(call->outputs, *to.mutable_outputs());
  } else if (const Copy* copy = std::get_if<Copy>(&work.operation)) {
    v1::Copy& to = *submission.mutable_copy();
    to.set_source(handle(copy->source));
    to.set_source_offset(copy->source_offset);
    to.set_destination(handle(copy->destination));
    to.set_destination_offset(copy->destination_offset);
    to.set_size(copy->size);
  } else if (const Fill* fill = std::get_if<Fill>(&work.operation)) {
    v1::Fill& to = *submission.mutable_fill();
    to.set_buffer(handle(fill->buffer));
    to.set_offset(fill->offset);
    to.set_size(fill->size);
    to.set_byte(fill->byte);
  }
  return {connection, connection->submissions().Submit(std::move(submission))};
}

bool Submission::done() const { return connection_->submissions().Done(*outcome_); }

absl::Status Submission::Wait(const Patience& patience) const {
  return connection_->submissions().Wait(*outcome_, patience);
}

void Submission::Cancel() const { connection_->submissions().Cancel(*outcome_); }

}  // namespace shunter::client
