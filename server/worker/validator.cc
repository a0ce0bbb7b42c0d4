#include "server/worker/validator.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::worker {
namespace {

// `describe` names the range, and is called only on failure.
template <typename Describe>
absl::StatusOr<hal::Span> SpanOf(const Buffer& buffer, uint64_t offset, uint64_t size,
                                 Describe describe) {
  const uint64_t capacity = buffer.memory->size();
  if (offset > capacity || size > capacity - offset) {
    return absl::OutOfRangeError(absl::StrCat(describe(), " needs ", size, " bytes at offset ",
                                              offset, ", but its buffer holds ", capacity));
  }
  return hal::Span{buffer.memory.get(), offset, size};
}

bool Overlap(const hal::Span& first, const hal::Span& second) {
  return first.memory == second.memory &&
         std::max(first.offset, second.offset) <
             std::min(first.offset + first.size, second.offset + second.size);
}

// A parameter and what the call binds to it.
struct Bound {
  std::string Describe() const {
    return absl::StrCat(output ? "output " : "input ", Quote(layout->name));
  }

  const module::TensorLayout* layout = nullptr;
  bool output = false;
  const v1::Binding* binding = nullptr;
  const Buffer* buffer = nullptr;
  hal::Span span;
};

absl::Status BindOutputs(const v1::Call& call, std::span<const std::shared_ptr<Buffer>> buffers,
                         std::span<Bound> outputs) {
  for (int i = 0; i < call.outputs_size(); ++i) {
    const v1::Binding& binding = call.outputs(i);
    const auto bound = std::ranges::find(outputs, binding.name(),
                                         [](const Bound& output) { return output.layout->name; });
    if (bound == outputs.end()) {
      return absl::InvalidArgumentError("there is no output named " + Quote(binding.name()));
    }
    if (bound->binding != nullptr) {
      return absl::InvalidArgumentError(bound->Describe() + " is given twice");
    }
    const auto type = static_cast<DataType>(binding.type());
    const std::span shape(binding.shape().data(), binding.shape().size());
    const module::TensorLayout& layout = *bound->layout;
    if ((type != DataType::kUnspecified || !shape.empty()) &&
        (type != layout.type || !std::ranges::equal(shape, layout.shape))) {
      return absl::InvalidArgumentError(absl::StrCat(bound->Describe(), " is ",
                                                     FormatTensorType(type, shape), ", expected ",
                                                     FormatTensorType(layout.type, layout.shape)));
    }
    bound->binding = &binding;
    bound->buffer = buffers[i].get();
  }
  return absl::OkStatus();
}

absl::Status Place(std::span<Bound> all) {
  for (Bound& bound : all) {
    if (bound.binding == nullptr) {
      return absl::InvalidArgumentError(bound.Describe() + " is missing");
    }
    if (bound.buffer == nullptr) continue;
    const uint64_t offset = bound.binding->offset();
    ASSIGN_OR_RETURN(bound.span, SpanOf(*bound.buffer, offset, bound.layout->size,
                                        [&] { return bound.Describe(); }));
    if (offset % bound.layout->alignment != 0) {
      return absl::InvalidArgumentError(absl::StrCat(bound.Describe(), " is at offset ", offset,
                                                     ", which is not a multiple of its alignment, ",
                                                     bound.layout->alignment));
    }
    if (!bound.output) continue;
    for (const Bound* earlier = all.data(); earlier != &bound; ++earlier) {
      if (Overlap(earlier->span, bound.span)) {
        return absl::InvalidArgumentError(bound.Describe() + " overlaps " + earlier->Describe());
      }
    }
  }
  return absl::OkStatus();
}

// A caller's word for an output's shape stands above the model's declaration.
absl::Status TakeOutputShapes(const v1::Call& call, std::vector<module::TensorLayout>& outputs) {
  for (const v1::Binding& binding : call.outputs()) {
    const auto output = std::ranges::find(outputs, binding.name(), &module::TensorLayout::name);
    if (output == outputs.end() || static_cast<DataType>(binding.type()) != output->type) continue;
    if (binding.shape_size() > kMaxOnnxRank) {
      return absl::InvalidArgumentError(absl::StrCat("output ", Quote(binding.name()), " has rank ",
                                                     binding.shape_size(), "; the limit is ",
                                                     kMaxOnnxRank));
    }
    output->shape.assign(binding.shape().begin(), binding.shape().end());
    ASSIGN_OR_RETURN(output->size, module::DenseSize(output->type, output->shape));
    output->open = false;
  }
  return absl::OkStatus();
}

// An Invoke binds only the outputs that it wants.
absl::Status BindModel(std::span<Bound> given, const internal::Invoke* invoke,
                       hal::ModelCall& call) {
  std::vector<Bound> all;
  std::ranges::copy_if(given, std::back_inserter(all), [&](const Bound& bound) {
    return bound.binding != nullptr || invoke == nullptr;
  });

  for (const Bound& bound : all) {
    if (invoke == nullptr && bound.layout->type == DataType::kString) {
      return absl::InvalidArgumentError(bound.Describe() +
                                        " holds strings, which only Invoke carries");
    }
    if (bound.layout->open && bound.buffer != nullptr) {
      return absl::InvalidArgumentError(
          bound.Describe() + " needs its type and shape, which the model does not declare");
    }
  }
  RETURN_IF_ERROR(Place(all));
  for (const Bound& bound : all) {
    const module::TensorLayout& layout = *bound.layout;
    hal::ModelTensor tensor = {std::string(layout.name), layout.type, layout.shape};
    if (bound.buffer != nullptr) {
      tensor.place = bound.span;
      tensor.reused = bound.buffer->staging;
    }
    (bound.output ? call.outputs : call.inputs).push_back(std::move(tensor));
  }
  if (invoke != nullptr) call.max_returned_bytes = invoke->max_returned_bytes();
  return absl::OkStatus();
}

std::vector<hal::Operation> OperationsFor(std::span<const Bound> all) {
  std::vector<hal::Operation> operations;
  std::vector<hal::Operation> afterwards;
  hal::Run run;
  run.bindings.reserve(all.size());
  for (const Bound& bound : all) {
    hal::Span& used = run.bindings.emplace_back(bound.span);
    if (bound.buffer->mirror) used.memory = bound.buffer->mirror.get();
    // Staging is reused, and a kernel that skips part of an output must not pass on another call's.
    if (bound.output && bound.buffer->staging) operations.emplace_back(hal::Clear{used, 0});
    if (!bound.buffer->mirror) continue;
    if (bound.output) {
      afterwards.emplace_back(hal::Transfer{used, bound.span});
    } else {
      operations.emplace_back(hal::Transfer{bound.span, used});
    }
  }
  operations.emplace_back(std::move(run));
  std::ranges::move(afterwards, std::back_inserter(operations));
  return operations;
}

}  // namespace

absl::StatusOr<hal::Operation> ValidateCopy(const v1::Copy& copy, const Buffer& source,
                                            const Buffer& destination) {
  hal::Transfer transfer;
  ASSIGN_OR_RETURN(transfer.from, SpanOf(source, copy.source_offset(), copy.size(),
                                         [] { return "the copy's source"; }));
  ASSIGN_OR_RETURN(transfer.to, SpanOf(destination, copy.destination_offset(), copy.size(),
                                       [] { return "the copy's destination"; }));
  if (Overlap(transfer.from, transfer.to)) {
    return absl::InvalidArgumentError("the copy's destination overlaps its source");
  }
  return transfer;
}

absl::StatusOr<hal::Operation> ValidateFill(const v1::Fill& fill, const Buffer& buffer) {
  if (fill.byte() > UINT8_MAX) {
    return absl::InvalidArgumentError(
        absl::StrCat("the fill's byte is ", fill.byte(), "; the limit is 255"));
  }
  ASSIGN_OR_RETURN(const hal::Span to,
                   SpanOf(buffer, fill.offset(), fill.size(), [] { return "the fill"; }));
  return hal::Clear{to, static_cast<uint8_t>(fill.byte())};
}

absl::StatusOr<hal::Span> ValidateFileTransfer(const v1::FileTransfer& transfer,
                                               const Buffer& buffer) {
  return SpanOf(buffer, transfer.offset(), transfer.size(), [] { return "the file transfer"; });
}

absl::Status ValidateAttachments(const module::Attachments& wanted,
                                 const std::map<std::string, std::shared_ptr<Buffer>>& given) {
  for (const auto& [name, attached] : given) {
    if (wanted.contains(name)) continue;
    return absl::InvalidArgumentError("it has no file or callback named " + Quote(name));
  }
  for (const auto& [name, kind] : wanted) {
    const bool file = kind == module::AttachmentKind::kFile;
    const std::string what = (file ? "file " : "callback ") + Quote(name);
    const auto attached = given.find(name);
    if (attached == given.end()) {
      return absl::InvalidArgumentError(what + " is missing; a local client must attach it");
    }
    if (file != (attached->second->file != nullptr)) {
      return absl::InvalidArgumentError(what + " is given a " + (file ? "callback" : "file"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ValidCall> ValidateCall(const v1::Call& call, const module::EntryPoint& entry_point,
                                       std::span<const std::shared_ptr<Buffer>> buffers,
                                       const internal::Invoke* invoke) {
  absl::InlinedVector<module::GivenTensor, 8> given;
  for (const v1::Binding& input : call.inputs()) {
    given.push_back({input.name(), static_cast<DataType>(input.type()),
                     std::span(input.shape().data(), input.shape().size())});
  }
  ValidCall valid;
  ASSIGN_OR_RETURN(valid.layout, entry_point.Resolve(given));
  module::CallLayout& layout = valid.layout;
  if (entry_point.onnx()) {
    RETURN_IF_ERROR(WithContext(TakeOutputShapes(call, layout.outputs), entry_point.label()));
  }

  absl::InlinedVector<Bound, 8> all;
  for (size_t i = 0; i < layout.inputs.size(); ++i) {
    const uint32_t place = layout.given[i];
    if (invoke != nullptr && layout.inputs[i].type == DataType::kString) {
      layout.inputs[i].size = invoke->input_sizes(static_cast<int>(place));
    }
    all.push_back({.layout = &layout.inputs[i],
                   .binding = &call.inputs(static_cast<int>(place)),
                   .buffer = buffers[place].get()});
  }
  for (const module::TensorLayout& output : layout.outputs) {
    all.push_back({.layout = &output, .output = true});
  }
  absl::Status status =
      BindOutputs(call, buffers.subspan(given.size()), std::span(all).subspan(given.size()));
  if (status.ok())
    status = entry_point.onnx() ? BindModel(all, invoke, valid.model_call) : Place(all);
  RETURN_IF_ERROR(WithContext(status, entry_point.label()));
  if (entry_point.onnx()) return valid;
  for (const Bound& bound : all) valid.spans.push_back(bound.span);
  valid.operations = OperationsFor(all);
  return valid;
}

}  // namespace shunter::worker
