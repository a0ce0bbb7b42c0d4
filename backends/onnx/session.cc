#include "backends/onnx/session.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <new>
#include <utility>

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
                                                         Site site) {
  auto session = std::make_unique<Session>(runtime, source.label, std::move(site));
  RETURN_IF_ERROR(session->Load(source));
  return session;
}

absl::Status Session::Load(const hal::ModelSource& source) {
  const Api& api = runtime_.api();
  ASSIGN_OR_RETURN(const auto options,
                   runtime_.Make(api.ReleaseSessionOptions, api.CreateSessionOptions));
  const auto threads = static_cast<int>(site_.own_threads);
  RETURN_IF_ERROR(runtime_.Check(threads == 0 ? api.DisablePerSessionThreads(options.get())
                                              : api.SetIntraOpNumThreads(options.get(), threads)));
  RETURN_IF_ERROR(runtime_.Check(api.SetSessionLogSeverityLevel(options.get(), kLogOnlyFatal)));
  RETURN_IF_ERROR(AddExternalData(runtime_, source, options.get()));
  if (const absl::Status used = site_.gpu ? UseGpu(*site_.gpu, options.get()) : absl::OkStatus();
      !used.ok()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot use the CUDA provider, whose libraries must be in SHUNTER_CUDA_LIBRARY_PATH or on "
        "the loader's path: ",
        used.message()));
  }
  auto session =
      runtime_.Make(api.ReleaseSession, api.CreateSessionFromArray, runtime_.environment(),
                    source.model.data(), source.model.size(), options.get());
  if (!session.ok()) return absl::InvalidArgumentError(session.status().message());
  session_ = *std::move(session);
  return absl::OkStatus();
}

absl::Status Session::UseGpu(const Site::Gpu& gpu, OrtSessionOptions* options) {
  const Api& api = runtime_.api();
  ASSIGN_OR_RETURN(const auto provider,
                   runtime_.Make(api.ReleaseCUDAProviderOptions, api.CreateCUDAProviderOptions));
  const std::string ordinal = absl::StrCat(gpu.ordinal);
  const char* key = "device_id";
  const char* value = ordinal.c_str();
  // This resets every other option, so it comes first.
  RETURN_IF_ERROR(runtime_.Check(api.UpdateCUDAProviderOptions(provider.get(), &key, &value, 1)));
  RETURN_IF_ERROR(runtime_.Check(
      api.UpdateCUDAProviderOptionsWithValue(provider.get(), "user_compute_stream", gpu.stream)));
  ASSIGN_OR_RETURN(gpu_memory_, runtime_.Make(api.ReleaseMemoryInfo, api.CreateMemoryInfo, "Cuda",
                                              kDeviceAllocator, gpu.ordinal, kDefaultMemory));
  return runtime_.Check(api.SessionOptionsAppendExecutionProvider_CUDA_V2(options, provider.get()));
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

absl::StatusOr<Value> Session::WrapInPlace(const hal::ModelTensor& tensor) const {
  const auto [start, on_gpu] = site_.locate(*tensor.place);
  return Wrap(runtime_, tensor.type, tensor.shape,
              {reinterpret_cast<const char*>(start), tensor.place->size},
              on_gpu ? gpu_memory_.get() : nullptr);
}

absl::Status Session::Copy(void* to, const void* from, size_t size, bool crosses) const {
  if (size == 0) return absl::OkStatus();
  if (crosses) return site_.gpu->copy(to, from, size);
  std::memcpy(to, from, size);
  return absl::OkStatus();
}

absl::Status Session::RunAlone(const hal::ModelCall& call, hal::ModelOutcome& outcome) {
  std::vector<Value> inputs;
  for (const hal::ModelTensor& input : call.inputs) {
    ASSIGN_OR_RETURN(Value value, WrapInPlace(input));
    inputs.push_back(std::move(value));
  }
  const bool in_place = !misdeclared_ && std::ranges::any_of(call.outputs, [](const auto& output) {
    return output.place.has_value();
  });
  auto results = Execute(call, inputs, in_place);
  if (!results.ok() && in_place) {
    // Only a run that is free to choose the shapes can tell whether they were the fault.
    results = Execute(call, inputs, false);
    const auto differs = [&](const std::pair<uint32_t, Result>& made) {
      const hal::ModelTensor& output = call.outputs[made.first];
      return output.place && output.shape != made.second.shape();
    };
    if (results.ok() && call.max_returned_bytes && std::ranges::any_of(*results, differs)) {
      misdeclared_ = true;
    }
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
    joined[i].resize(size);
    char* next = joined[i].data();
    for (const hal::ModelCall* call : calls) {
      const hal::Span& place = *call->inputs[i].place;
      const auto [start, on_gpu] = site_.locate(place);
      RETURN_IF_ERROR(Copy(std::exchange(next, next + place.size), start, place.size, on_gpu));
    }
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
      if (output.reused)
        std::fill_n(site_.locate(*output.place).start, output.place->size, std::byte{0});
      ASSIGN_OR_RETURN(value, WrapInPlace(output));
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
      const auto [start, on_gpu] = site_.locate(*output.place);
      RETURN_IF_ERROR(Copy(start, bytes.data(), bytes.size(), on_gpu));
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
