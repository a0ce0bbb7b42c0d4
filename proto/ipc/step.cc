#include "proto/ipc/step.h"

#include <cstring>
#include <span>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "google/protobuf/io/coded_stream.h"

namespace shunter::ipc {
namespace {

template <typename T>
bool Take(std::string_view& record, std::span<T> values) {
  if (record.size() < values.size_bytes()) return false;
  record.remove_prefix(record.copy(reinterpret_cast<char*>(values.data()), values.size_bytes()));
  return true;
}

template <typename T>
void Append(std::string& record, std::span<const T> values) {
  record.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

void AddPoints(const Step::Points& points,
               google::protobuf::RepeatedPtrField<v1::TimelinePoint>& to) {
  for (const auto& [timeline, value] : points) {
    v1::TimelinePoint& added = *to.Add();
    added.set_timeline(timeline);
    added.set_value(value);
  }
}

}  // namespace

absl::StatusOr<Step> Step::Parse(std::string_view record) {
  const size_t size = record.size();
  Step step;
  bool whole = Take(record, std::span(&step.header, size_t{1}));
  step.waits.resize(step.header.waits);
  step.signals.resize(step.header.signals);
  whole = whole && Take<StepPoint>(record, step.waits) && Take<StepPoint>(record, step.signals);
  if (!whole) {
    return absl::InvalidArgumentError(
        absl::StrCat("a record of ", size, " bytes is too short for its header and points"));
  }
  if (step.header.kind < StepKind::kBarrier || step.header.kind > StepKind::kOther) {
    return absl::InvalidArgumentError(
        absl::StrCat("a record is of the unknown kind ", step.header.kind));
  }
  step.payload = record;
  return step;
}

void Step::WriteTo(std::string& record) const {
  StepHeader counted = header;
  counted.waits = waits.size();
  counted.signals = signals.size();
  record.clear();
  Append<StepHeader>(record, {&counted, 1});
  Append<StepPoint>(record, waits);
  Append<StepPoint>(record, signals);
  record.append(payload);
}

absl::StatusOr<v1::Submission> Step::ToSubmission() const {
  v1::Submission submission;
  submission.set_id(header.id);
  submission.set_queue(header.queue);
  submission.set_timeout_microseconds(header.timeout_microseconds);
  AddPoints(waits, *submission.mutable_waits());
  AddPoints(signals, *submission.mutable_signals());
  if (header.kind == StepKind::kRefusal) submission.set_refusal(Printable(payload));
  google::protobuf::MessageLite* work = nullptr;
  if (header.kind == StepKind::kCall) work = submission.mutable_call();
  if (header.kind == StepKind::kCopy) work = submission.mutable_copy();
  if (header.kind == StepKind::kFill) work = submission.mutable_fill();
  v1::Submission other;
  if (header.kind == StepKind::kOther) work = &other;
  if (work == nullptr) return submission;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(payload.data()),
                                               static_cast<int>(payload.size()));
  // Well under Protobuf's own limit, so that it still parses once other messages enclose it.
  input.SetRecursionLimit(kMaxPayloadDepth);
  if (!work->ParseFromCodedStream(&input) || !input.ConsumedEntireMessage()) {
    return absl::InvalidArgumentError("a record's payload is not a valid " + work->GetTypeName());
  }
  if (work != &other) return submission;
  // The header has the last word on all but the work.
  other.clear_id();
  other.clear_queue();
  other.clear_timeout_microseconds();
  other.clear_waits();
  other.clear_signals();
  if (other.has_refusal()) other.set_refusal(Printable(other.refusal()));
  submission.MergeFrom(other);
  return submission;
}

}  // namespace shunter::ipc
