// What the front and a worker both need to know of a submission's message.
#pragma once

#include <algorithm>

#include "shunter/v1/shunter.pb.h"

namespace shunter::ipc {

// Null unless it reads or writes a file.
inline const v1::FileTransfer* FileTransferOf(const v1::Submission& submission) {
  if (submission.has_read_file()) return &submission.read_file();
  return submission.has_write_file() ? &submission.write_file() : nullptr;
}

// Calls `translate` with each buffer, file and callback that the work names,
// and puts its result in that one's place.
void TranslateBuffers(v1::Submission& submission, const auto& translate) {
  if (submission.has_copy()) {
    v1::Copy& copy = *submission.mutable_copy();
    copy.set_source(translate(copy.source()));
    copy.set_destination(translate(copy.destination()));
  } else if (submission.has_fill()) {
    submission.mutable_fill()->set_buffer(translate(submission.fill().buffer()));
  } else if (submission.has_call()) {
    v1::Call& call = *submission.mutable_call();
    for (auto* bindings : {call.mutable_inputs(), call.mutable_outputs()}) {
      for (v1::Binding& binding : *bindings) binding.set_buffer(translate(binding.buffer()));
    }
    for (v1::Attachment& attachment : *call.mutable_attachments()) {
      attachment.set_handle(translate(attachment.handle()));
    }
  } else if (FileTransferOf(submission) != nullptr) {
    v1::FileTransfer& transfer = submission.has_read_file() ? *submission.mutable_read_file()
                                                            : *submission.mutable_write_file();
    transfer.set_file(translate(transfer.file()));
    transfer.set_buffer(translate(transfer.buffer()));
  } else if (submission.has_allocate()) {
    submission.set_allocate(translate(submission.allocate()));
  } else if (submission.has_free()) {
    submission.set_free(translate(submission.free()));
  }
}

// A field from a later release. Ignoring one could give a wrong answer and call it a success.
inline constexpr auto kHasOwnUnknownField = [](const auto& message) {
  return !message.GetReflection()->GetUnknownFields(message).empty();
};

inline bool HasUnknownField(const v1::Submission& submission) {
  const auto any = [](const auto& all) {
    return std::any_of(all.begin(), all.end(), kHasOwnUnknownField);
  };
  return kHasOwnUnknownField(submission) || kHasOwnUnknownField(submission.call()) ||
         kHasOwnUnknownField(submission.copy()) || kHasOwnUnknownField(submission.fill()) ||
         any(submission.call().inputs()) || any(submission.call().outputs()) ||
         any(submission.call().attachments()) || kHasOwnUnknownField(submission.read_file()) ||
         kHasOwnUnknownField(submission.write_file());
}

}  // namespace shunter::ipc
