#include "backends/onnx/session.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <new>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::onnx {
namespace {

absl::Status AddExternalData(const Runtime& runtime, const hal::ModelSource& source,
                             OrtSessionOptions* options) {
  if (source.external_data.empty()) return absl::OkStatus();
  std::vector<const char*> locations;
  std::vector<char*> contents;
  std::vector<size_t> sizes;
  for (const auto& [location, bytes] : source.external_data) {
    locations.push_back(location.c_str());
    // It only reads them.
    contents.push_back(const_cast<char*>(reinterpret_cast<const char*>(bytes.data())));
    sizes.push_back(bytes.size());
  }
  return runtime.Check(runtime.api().AddExternalInitializersFromFilesInMemory(
      options, locations.data(), contents.data(), sizes.data(), sizes.size()));
}

// The copies made here are as large as a client likes.
absl::Status Guarded(const auto& run) {
  try {
    return run();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the host is out of memory");
  }
}

int64_t RowsOf(const hal::ModelCall& call) { return call.inputs.front().shape.front(); }

}  // namespace

absl::StatusOr<std::unique_ptr<Session>> Session::Create(const Runtime& runtime,
                                                         const hal::ModelSource& source,
                                                         size_t own_threads, Locate locate) {
  const Api& api = runtime.api();
  ASSIGN_OR_RETURN(const auto options,
                   runtime.Make(api.ReleaseSessionOptions, api.CreateSessionOptions));
  RETURN_IF_ERROR(runtime.Check(
      own_threads == 0 ? api.DisablePerSessionThreads(options.get())
                       : api.SetIntraOpNumThreads(options.get(), static_cast<int>(own_threads))));
  RETURN_IF_ERROR(runtime.Check(api.SetSessionLogSeverityLevel(options.get(), kLogOnlyFatal)));
  RETURN_IF_ERROR(AddExternalData(runtime, source, options.get()));
  auto session = runtime.Make(api.ReleaseSession, api.CreateSessionFromArray, runtime.environment(),
                              source.model.data(), source.model.size(), options.get());
  if (!session.ok()) return absl::InvalidArgumentError(session.status().message());
  return std::make_unique<Session>(runtime, *std::move(session), source.label, locate);
}

void Session::Run(std::span<const hal::ModelCall* const> calls,
                  std::span<hal::ModelOutcome> outcomes) {
  if (calls.size() == 1 || !Guarded([&] { return RunTogether(calls, outcomes); }).ok()) {
    for (size_t i = 0; i < calls.size(); ++i) {
      outcomes[i] = {};
      outcomes[i].status = Guarded([&] { return RunAlone(*calls[i], outcomes[i]); });
    }
  }
  for (hal::ModelOutcome& outcome : outcomes) outcome.status = WithContext(outcome.status, label_);
}

std::string_view Session::BytesOf(const hal::ModelTensor& tensor) const {
  return {reinterpret_cast<const char*>(locate_(*tensor.place)), tensor.place->size};
}

absl::Status Session::RunAlone(const hal::ModelCall& call, hal::ModelOutcome& outcome) {
  std::vector<Value> inputs;
  for (const hal::ModelTensor& input : call.inputs) {
    ASSIGN_OR_RETURN(Value value, Wrap(runtime_, input.type, input.shape, BytesOf(input)));
    inputs.push_back(std::move(value));
  }
  const bool in_place = !misdeclared_ && std::ranges::any_of(call.outputs, [](const auto& output) {
    return output.place.has_value();
  });
  auto results = Execute(call, inputs, in_place);
  if (!results.ok() && in_place) {
    // Only a run that is free to choose the shapes can tell whether they were the fault.
    results = Execute(call, inputs, false);
    if (results.ok() && call.max_returned_bytes) misdeclared_ = true;
  }
  RETURN_IF_ERROR(results.status());
  std::vector<Piece> pieces;
  for (const auto& [index, result] : *results) {
    pieces.push_back({index, result.shape(), result.bytes()});
  }
  return Deliver(call, pieces, outcome);
}

absl::Status Session::RunTogether(std::span<const hal::ModelCall* const> calls,
                                  std::span<hal::ModelOutcome> outcomes) {
  const hal::ModelCall& first = *calls.front();
  int64_t rows = 0;
  for (const hal::ModelCall* call : calls) rows += RowsOf(*call);
  std::vector<std::string> joined(first.inputs.size());
  std::vector<Value> inputs;
  for (size_t i = 0; i < joined.size(); ++i) {
    uint64_t size = 0;
    for (const hal::ModelCall* call : calls) size += call->inputs[i].place->size;
    joined[i].reserve(size);
    for (const hal::ModelCall* call : calls) joined[i].append(BytesOf(call->inputs[i]));
    Shape shape = first.inputs[i].shape;
    shape.front() = rows;
    ASSIGN_OR_RETURN(Value value, Wrap(runtime_, first.inputs[i].type, shape, joined[i]));
    inputs.push_back(std::move(value));
  }
  ASSIGN_OR_RETURN(auto results, Execute(first, inputs, false));
  for (const auto& [index, result] : results) {
    if (result.shape().empty() || result.shape().front() != rows) {
      return absl::AbortedError("an output does not have a row for each row of the inputs");
    }
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    std::vector<Piece> pieces;
    for (auto& [index, result] : results) {
      pieces.push_back({index, result.shape(), result.TakeRows(RowsOf(*calls[i]))});
      pieces.back().shape.front() = RowsOf(*calls[i]);
    }
    outcomes[i].status = Deliver(*calls[i], pieces, outcomes[i]);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::pair<uint32_t, Result>>> Session::Execute(
    const hal::ModelCall& call, std::span<const Value> inputs, bool in_place) const {
  absl::InlinedVector<const char*, 8> input_names, output_names;
  absl::InlinedVector<const OrtValue*, 8> given;
  for (size_t i = 0; i < inputs.size(); ++i) {
    input_names.push_back(call.inputs[i].name.c_str());
    given.push_back(inputs[i].get());
  }
  std::vector<Value> outputs;
  absl::InlinedVector<OrtValue*, 8> wanted;
  for (const hal::ModelTensor& output : call.outputs) {
    Value& value = outputs.emplace_back(nullptr, runtime_.api().ReleaseValue);
    // An input that is an output as well is handed back as it is, and nothing is written.
    if (in_place && output.place &&
        std::ranges::count(call.inputs, output.name, &hal::ModelTensor::name) == 0) {
      if (output.reused) std::fill_n(locate_(*output.place), output.place->size, std::byte{0});
      ASSIGN_OR_RETURN(value, Wrap(runtime_, output.type, output.shape, BytesOf(output)));
    }
    output_names.push_back(output.name.c_str());
    wanted.push_back(value.get());
  }
  RETURN_IF_ERROR(runtime_.Check(runtime_.api().Run(session_.get(), nullptr, input_names.data(),
                                                    given.data(), given.size(), output_names.data(),
                                                    wanted.size(), wanted.data())));
  // From here on, `outputs` owns those that the run has made, and only those.
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i].reset(outputs[i] ? nullptr : wanted[i]);
  std::vector<std::pair<uint32_t, Result>> results;
  for (uint32_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i]) continue;
    absl::StatusOr<Result> result =
        Result::Read(runtime_, std::move(outputs[i]), call.outputs[i].type);
    if (!result.ok()) return WithContext(result.status(), "output " + Quote(call.outputs[i].name));
    results.emplace_back(i, *std::move(result));
  }
  return results;
}

absl::Status Session::Deliver(const hal::ModelCall& call, std::span<const Piece> pieces,
                              hal::ModelOutcome& outcome) const {
  std::vector<std::string_view> returned;
  uint64_t total = 0;
  for (const auto& [index, shape, bytes] : pieces) {
    const hal::ModelTensor& output = call.outputs[index];
    if (output.place && output.shape == shape) {
      bytes.copy(reinterpret_cast<char*>(locate_(*output.place)), bytes.size());
      continue;
    }
    if (!call.max_returned_bytes) {
      return absl::InvalidArgumentError(absl::StrCat(
          "output ", Quote(output.name), " came out as ", FormatTensorType(output.type, shape),
          ", but is bound as ", FormatTensorType(output.type, output.shape)));
    }
    outcome.returned.push_back({index, shape, bytes.size()});
    returned.push_back(bytes);
    total += bytes.size();
  }
  if (total > call.max_returned_bytes.value_or(0)) {
    return absl::ResourceExhaustedError(absl::StrCat("the outputs take ", FormatBytes(total),
                                                     "; there is room to return ",
                                                     FormatBytes(*call.max_returned_bytes)));
  }
  if (total <= hal::ModelOutcome::kMaxDataBytes) {
    for (const std::string_view bytes : returned) outcome.data.append(bytes);
    return absl::OkStatus();
  }
  outcome.file = UniqueFd(memfd_create("shunter-outputs", MFD_CLOEXEC));
  if (!outcome.file.valid()) return SystemError("cannot create a file for the outputs", errno);
  for (const std::string_view bytes : returned) {
    RETURN_IF_ERROR(WriteAll(outcome.file.get(), std::as_bytes(std::span(bytes))));
  }
  return absl::OkStatus();
}

}  // namespace shunter::onnx
