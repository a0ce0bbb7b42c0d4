// Work, as the record that either transport takes.
#pragma once

#include <span>
#include <string>

#include "proto/ipc/step.h"
#include "shunter/client.h"

namespace shunter::client::internal {

// A binding by the buffer's handle. It refers to its name and shape.
struct BoundTensor {
  const std::string* name = nullptr;
  uint64_t buffer = 0;
  uint64_t offset = 0;
  DataType type = DataType::kUnspecified;
  std::span<const int64_t> shape;
};
using BoundTensors = absl::InlinedVector<BoundTensor, 4>;

// In place of the queue's. Zero leaves that.
struct Urgency {
  int32_t priority = 0;
  uint64_t deadline_microseconds = 0;
};

// Each makes `step` a whole submission and gives its record, which lasts until this thread's next
// call. One that is too large to send becomes a refusal, so that it still fails its signals.
std::string& EncodeBarrier(ipc::Step& step);
std::string& EncodeCall(ipc::Step& step, const std::string& module, const std::string& entry_point,
                        const BoundTensors& inputs, const BoundTensors& outputs,
                        std::span<const Attachment> attachments, const Urgency& urgency = {});
std::string& EncodeCopy(ipc::Step& step, uint64_t source, uint64_t source_offset,
                        uint64_t destination, uint64_t destination_offset, uint64_t size);
std::string& EncodeFill(ipc::Step& step, uint64_t buffer, uint64_t offset, uint64_t size,
                        uint8_t byte);
// For any other work.
std::string& EncodeOther(ipc::Step& step, const v1::Submission& work);

// The daemon cannot parse a message that holds other text than UTF-8, and so could not say why.
absl::Status CheckText(std::initializer_list<std::string_view> texts);

}  // namespace shunter::client::internal
