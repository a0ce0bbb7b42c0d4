#include "clients/cpp/encoding.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/connection.h"

namespace shunter::client::internal {
namespace {

// The daemon's own limits are lower, or the same.
constexpr size_t kMaxPayloadBytes = 128 << 10;
constexpr size_t kMaxPoints = 1024;
constexpr size_t kDaemonsMaxPoints = 256;

// Reused, so that a submission allocates nothing here.
struct Scratch {
  v1::Call call;
  std::string payload;
  std::string record;
};

Scratch& GetScratch() {
  thread_local Scratch scratch;
  return scratch;
}

// A name that cannot be sent would break the stream. Quoted, it is refused like any unknown name,
// which also fails the submission's signals.
void SetName(std::string& to, const std::string& name) {
  if (CheckText({name}).ok()) {
    to = name;
  } else {
    to = Quote(name);
  }
}

void AddBindings(const BoundTensors& tensors, google::protobuf::RepeatedPtrField<v1::Binding>& to) {
  for (const BoundTensor& tensor : tensors) {
    v1::Binding& added = *to.Add();
    SetName(*added.mutable_name(), *tensor.name);
    added.set_buffer(tensor.buffer);
    added.set_offset(tensor.offset);
    added.set_type(static_cast<v1::DataType>(tensor.type));
    added.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  }
}

std::string& Encode(ipc::Step& step, ipc::StepKind kind,
                    const google::protobuf::MessageLite* work) {
  Scratch& scratch = GetScratch();
  scratch.payload.clear();
  if (work != nullptr) work->AppendToString(&scratch.payload);
  step.header.kind = kind;
  const size_t points = std::max(step.waits.size(), step.signals.size());
  if (scratch.payload.size() > kMaxPayloadBytes || points > kMaxPoints) {
    scratch.payload = points > kMaxPoints
                          ? absl::StrCat("the submission has ", points,
                                         " waits or signals; the limit is ", kDaemonsMaxPoints)
                          : absl::StrCat("the submission's message is ", scratch.payload.size(),
                                         " bytes; the limit is ", kMaxPayloadBytes);
    step.header.kind = ipc::StepKind::kRefusal;
    step.waits.clear();
    step.signals.resize(std::min(step.signals.size(), kDaemonsMaxPoints));
  }
  step.payload = scratch.payload;
  step.WriteTo(scratch.record);
  return scratch.record;
}

}  // namespace

std::string& EncodeBarrier(ipc::Step& step) {
  return Encode(step, ipc::StepKind::kBarrier, nullptr);
}

std::string& EncodeCall(ipc::Step& step, const std::string& module, const std::string& entry_point,
                        const BoundTensors& inputs, const BoundTensors& outputs,
                        std::span<const Attachment> attachments, const Urgency& urgency) {
  v1::Call& call = GetScratch().call;
  call.Clear();
  SetName(*call.mutable_module(), module);
  SetName(*call.mutable_entry_point(), entry_point);
  if (urgency.priority != 0) call.set_priority(urgency.priority);
  if (urgency.deadline_microseconds != 0)
    call.set_deadline_microseconds(urgency.deadline_microseconds);
  AddBindings(inputs, *call.mutable_inputs());
  AddBindings(outputs, *call.mutable_outputs());
  for (const Attachment& attachment : attachments) {
    v1::Attachment& added = *call.add_attachments();
    SetName(*added.mutable_name(), attachment.name);
    added.set_handle(Access::Of(attachment)->handle);
  }
  return Encode(step, ipc::StepKind::kCall, &call);
}

std::string& EncodeCopy(ipc::Step& step, uint64_t source, uint64_t source_offset,
                        uint64_t destination, uint64_t destination_offset, uint64_t size) {
  v1::Copy copy;
  copy.set_source(source);
  copy.set_source_offset(source_offset);
  copy.set_destination(destination);
  copy.set_destination_offset(destination_offset);
  copy.set_size(size);
  return Encode(step, ipc::StepKind::kCopy, &copy);
}

std::string& EncodeFill(ipc::Step& step, uint64_t buffer, uint64_t offset, uint64_t size,
                        uint8_t byte) {
  v1::Fill fill;
  fill.set_buffer(buffer);
  fill.set_offset(offset);
  fill.set_size(size);
  fill.set_byte(byte);
  return Encode(step, ipc::StepKind::kFill, &fill);
}

std::string& EncodeOther(ipc::Step& step, const v1::Submission& work) {
  return Encode(step, ipc::StepKind::kOther, &work);
}

absl::Status CheckText(std::initializer_list<std::string_view> texts) {
  constexpr size_t kLongest = 4096;
  for (const std::string_view text : texts) {
    if (text.size() > kLongest) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quote(text), " has ", text.size(), " bytes; the limit is ", kLongest));
    }
    if (!google::protobuf::internal::IsStructurallyValidUTF8(text.data(),
                                                             static_cast<int>(text.size()))) {
      return absl::InvalidArgumentError(Quote(text) + " is not UTF-8");
    }
  }
  return absl::OkStatus();
}

}  // namespace shunter::client::internal
