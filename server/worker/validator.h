// Checks a submission's work against its buffers and turns it into device operations. Nothing below
// this trusts a client's numbers, or needs to check them again.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/device.h"
#include "server/module/entry_point.h"
#include "server/module/host_commands.h"
#include "server/worker/buffer.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

absl::StatusOr<hal::Operation> ValidateCopy(const v1::Copy& copy, const Buffer& source,
                                            const Buffer& destination);

absl::StatusOr<hal::Operation> ValidateFill(const v1::Fill& fill, const Buffer& buffer);

absl::StatusOr<hal::Span> ValidateFileTransfer(const v1::FileTransfer& transfer,
                                               const Buffer& buffer);

absl::Status ValidateAttachments(const module::Attachments& wanted,
                                 const std::map<std::string, std::shared_ptr<Buffer>>& given);

struct ValidCall {
  module::CallLayout layout;
  // For a compiled entry point: where the caller has its inputs and then its outputs; and one Run,
  // which still lacks its executable, with the transfers to and from staging around it.
  std::vector<hal::Span> spans;
  std::vector<hal::Operation> operations;
  // For an ONNX model. Its tensors are in the signature's order.
  hal::ModelCall model_call;
};

// `buffers` are those of the call's inputs and then its outputs, in the call's order. `invoke`
// may be null.
absl::StatusOr<ValidCall> ValidateCall(const v1::Call& call, const module::EntryPoint& entry_point,
                                       std::span<const std::shared_ptr<Buffer>> buffers,
                                       const internal::Invoke* invoke);

}  // namespace shunter::worker
