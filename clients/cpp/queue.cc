// Queues and their submissions.

#include "base/status.h"
#include "clients/cpp/connection.h"
#include "clients/cpp/encoding.h"
#include "clients/cpp/fork.h"
#include "clients/cpp/notice.h"
#include "clients/cpp/stalls.h"
#include "shunter/client.h"

namespace shunter::client {
namespace {

uint64_t HandleOf(const Handle& handle) { return internal::Access::Of(handle)->handle; }

void AddPoints(const std::vector<TimelinePoint>& points, ipc::Step::Points& to) {
  for (const TimelinePoint& point : points) to.push_back({HandleOf(point.timeline), point.value});
}

internal::BoundTensors Bind(const std::vector<Binding>& bindings) {
  internal::BoundTensors bound;
  for (const Binding& one : bindings) {
    bound.push_back({&one.name, HandleOf(one.buffer), one.offset, one.type, one.shape});
  }
  return bound;
}

// The kinds of work that have no StepKind of their own.
v1::Submission DescribeOther(const Work& work) {
  v1::Submission other;
  if (const Allocate* allocate = std::get_if<Allocate>(&work.operation)) {
    other.set_allocate(HandleOf(allocate->buffer));
  } else if (const Free* free = std::get_if<Free>(&work.operation)) {
    other.set_free(HandleOf(free->buffer));
  } else {
    const auto& transfer = std::get<FileTransfer>(work.operation);
    v1::FileTransfer& message = transfer.direction == FileTransfer::Direction::kRead
                                    ? *other.mutable_read_file()
                                    : *other.mutable_write_file();
    message.set_file(HandleOf(transfer.file));
    message.set_position(transfer.position);
    message.set_buffer(HandleOf(transfer.buffer));
    message.set_offset(transfer.offset);
    message.set_size(transfer.size);
  }
  return other;
}

std::string& Encode(const Work& work, ipc::Step& step) {
  AddPoints(work.waits, step.waits);
  AddPoints(work.signals, step.signals);
  if (work.timeout) step.header.timeout_microseconds = internal::ToMicroseconds(*work.timeout);
  if (const Call* call = std::get_if<Call>(&work.operation)) {
    return internal::EncodeCall(step, call->module, call->entry_point, Bind(call->inputs),
                                Bind(call->outputs), call->attachments);
  }
  if (const Copy* copy = std::get_if<Copy>(&work.operation)) {
    return internal::EncodeCopy(step, HandleOf(copy->source), copy->source_offset,
                                HandleOf(copy->destination), copy->destination_offset, copy->size);
  }
  if (const Fill* fill = std::get_if<Fill>(&work.operation)) {
    return internal::EncodeFill(step, HandleOf(fill->buffer), fill->offset, fill->size, fill->byte);
  }
  if (std::holds_alternative<std::monostate>(work.operation)) return internal::EncodeBarrier(step);
  return internal::EncodeOther(step, DescribeOther(work));
}

}  // namespace

Submission Queue::Submit(const Work& work) const {
  const internal::Resource& queue = resource();
  ipc::Step step = {.header = {.queue = queue.handle}};
  std::string& record = Encode(work, step);
  auto outcome = std::make_shared<internal::Outcome>();
  outcome->queue = queue.handle;
  outcome->waits = std::move(step.waits);
  outcome->signals = std::move(step.signals);
  std::shared_ptr<internal::Transport> transport = queue.connection->TransportTo(queue.device);
  transport->Submit(outcome, record);
  if (const Allocate* allocate = std::get_if<Allocate>(&work.operation);
      allocate != nullptr && !internal::Forked()) {
    internal::Resource& buffer = *internal::Access::Of(allocate->buffer);
    const std::lock_guard lock(buffer.allocation_mutex);
    buffer.allocation_transport = transport;
    buffer.allocation = outcome;
  }
  return internal::Access::Make<Submission>(queue.connection, std::move(transport),
                                            std::move(outcome));
}

bool Submission::done() const { return internal::Forked() || transport_->Done(*outcome_); }

absl::Status Submission::Wait(const Patience& patience) const {
  RETURN_IF_ERROR(internal::CheckNotForked());
  const absl::Status status = transport_->Wait(*outcome_, patience);
  if (!internal::Stalled(status, patience)) return status;
  if (outcome_->done) return outcome_->status;
  return Explain(status, *connection_, transport_->PointsBehind(*outcome_), patience);
}

absl::StatusOr<Notice> Submission::Notify() const {
  RETURN_IF_ERROR(internal::CheckNotForked());
  ASSIGN_OR_RETURN(const auto event, internal::Event::Create());
  transport_->Then(*outcome_, internal::Event::Setter(event));
  return internal::Access::Make<Notice>(event);
}

void Submission::Cancel() const {
  if (!internal::Forked()) transport_->Cancel(*outcome_);
}

int Notice::fd() const { return event_->fd.get(); }

}  // namespace shunter::client
