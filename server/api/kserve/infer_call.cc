#include "server/api/kserve/infer_call.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/task_runner.h"
#include "server/api/kserve/classification.h"
#include "server/api/kserve/contents.h"
#include "server/api/kserve/elements.h"
#include "server/api/kserve/in_place.h"
#include "server/api/kserve/parameters.h"
#include "server/control/daemon.h"
#include "server/control/limits.h"
#include "server/serving/models.h"
#include "server/serving/types.h"

namespace shunter::api::kserve {
namespace {

// Spends nothing on the context unless there is a failure.
absl::Status About(const char* kind, std::string_view name, const absl::Status& status) {
  return status.ok() ? status : WithContext(status, kind + (" " + Quote(name)));
}

}  // namespace

std::optional<absl::Status> InferCall::Start(std::span<const std::string_view> raw) {
  if (const absl::Status decoded = Decode(raw); !decoded.ok()) {
    Finish(decoded);
  } else if (shared_input_bytes_ <= kLargestQuickCopy) {
    Run();
  } else {
    endpoint_.copiers().Post([self = shared_from_this()] { self->Run(); });
  }
  const std::lock_guard lock(mutex_);
  return outcome_;
}

void InferCall::Then(Endpoint::Done done) {
  std::unique_lock lock(mutex_);
  if (!outcome_) {
    done_ = std::move(done);
    return;
  }
  const absl::Status outcome = *outcome_;
  lock.unlock();
  done(outcome);
}

void InferCall::Cancel() {
  std::unique_lock lock(mutex_);
  cancelled_ = true;
  const serving::Cancel cancel = std::exchange(cancel_, nullptr);
  lock.unlock();
  if (cancel) cancel();
}

absl::Status InferCall::Decode(std::span<const std::string_view> raw) {
  ASSIGN_OR_RETURN(ticket_, endpoint_.daemon().services().admission.Enter());
  decoded_.tenant = endpoint_.tenant();
  decoded_.deadline = deadline_;
  decoded_.admitted = true;
  ASSIGN_OR_RETURN(model_,
                   endpoint_.models().Find(request_.model_name(), request_.model_version()));

  if (const Parameters& parameters = request_.parameters(); !parameters.empty()) {
    ASSIGN_OR_RETURN(decoded_.sequence, ReadSequence(parameters));
    ASSIGN_OR_RETURN(decoded_.priority, ReadCount(parameters, "priority"));
    ASSIGN_OR_RETURN(decoded_.timeout_microseconds, ReadCount(parameters, "timeout"));
  }
  RETURN_IF_ERROR(DecodeInputs(raw));
  decoded_.outputs.reserve(request_.outputs_size());
  for (int index = 0; index < request_.outputs_size(); ++index) {
    RETURN_IF_ERROR(About("output", request_.outputs(index).name(), DecodeOutput(index)));
  }
  // A client that has given up may be using its region for something else.
  cheap_ = model_->profile().statistics.cheap() && !model_->MayLoop() && deliveries_.empty() &&
           !decoded_.sequence;
  return PlaceSharedTensors();
}

absl::Status InferCall::DecodeInputs(std::span<const std::string_view> raw) {
  const size_t raw_count = raw.empty() ? request_.raw_input_contents_size() : raw.size();
  size_t next = 0;
  decoded_.inputs.reserve(request_.inputs_size());
  for (const auto& tensor : request_.inputs()) {
    const size_t shared_before = shared_inputs_.size();
    RETURN_IF_ERROR(About("input", tensor.name(), DecodeInput(tensor, raw_count > 0)));
    if (shared_inputs_.size() > shared_before) continue;
    if (next < raw_count) {
      decoded_.inputs.back().data =
          raw.empty() ? request_.raw_input_contents(static_cast<int>(next)) : raw[next];
    }
    ++next;
  }
  if (raw_count == 0 || raw_count == next) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("raw_input_contents has ", raw_count,
                                                 " entries, but the request has ", next,
                                                 " inputs that are not in shared memory"));
}

absl::Status InferCall::DecodeInput(const inference::ModelInferRequest::InferInputTensor& tensor,
                                    bool has_raw) {
  control::Input& input = decoded_.inputs.emplace_back();
  input.name = tensor.name();
  input.shape.assign(tensor.shape().begin(), tensor.shape().end());
  ASSIGN_OR_RETURN(input.type, ParseDataType(tensor.datatype()));
  ASSIGN_OR_RETURN(auto range, ReadRegionRange(tensor.parameters(), endpoint_.regions()));
  const uint64_t count = tensor.has_contents() ? CountContents(tensor.contents()) : 0;
  if (count > 0 && (range || has_raw)) {
    return absl::InvalidArgumentError(range ? "it has both contents and shared memory"
                                            : "it has contents, which a request that uses "
                                              "raw_input_contents must not have");
  }
  if (range) {
    shared_inputs_.push_back({decoded_.inputs.size() - 1, *std::move(range)});
  } else if (!has_raw) {
    ASSIGN_OR_RETURN(input.data,
                     DecodeContents(tensor.contents(), input.type, converted_.emplace_front()));
    return CheckElementCount(input.shape, count);
  }
  return absl::OkStatus();
}

absl::Status InferCall::DecodeOutput(int index) {
  const auto& tensor = request_.outputs(index);
  decoded_.outputs.emplace_back(tensor.name());
  if (tensor.parameters().empty()) return absl::OkStatus();
  deliveries_.resize(request_.outputs_size());
  Delivery& delivery = deliveries_[index];
  ASSIGN_OR_RETURN(delivery.classes, ReadCount(tensor.parameters(), "classification"));
  ASSIGN_OR_RETURN(delivery.range, ReadRegionRange(tensor.parameters(), endpoint_.regions()));
  if (delivery.classes > 0 && delivery.range) {
    return absl::InvalidArgumentError("a classification cannot be put in shared memory");
  }
  return absl::OkStatus();
}

absl::Status InferCall::PlaceSharedTensors() {
  InPlace in_place(*model_);
  for (const SharedInput& shared : shared_inputs_) {
    control::Input& input = decoded_.inputs[shared.index];
    if (input.type != DataType::kString) input.place = in_place.ForInput(shared.range);
    if (input.place.buffer) continue;
    if (!share_.Grow(shared.range.size)) {
      return absl::ResourceExhaustedError(
          absl::StrCat("input ", Quote(input.name), ": its ", FormatBytes(shared.range.size),
                       " would take the shared memory inputs of the requests in flight past the "
                       "limit of ",
                       FormatBytes(kMaxRegionInputBytes)));
    }
    shared_input_bytes_ += shared.range.size;
  }
  for (const Delivery& delivery : deliveries_) {
    decoded_.output_places.push_back(delivery.range ? in_place.ForOutput(*delivery.range)
                                                    : control::Place());
  }
  decoded_.device = in_place.device();
  return absl::OkStatus();
}

absl::Status InferCall::ReadSharedInputs() {
  for (SharedInput& shared : shared_inputs_) {
    control::Input& input = decoded_.inputs[shared.index];
    if (input.place.buffer) continue;
    const uint64_t size = shared.range.size;
    shared.bytes = std::make_unique_for_overwrite<char[]>(size);
    RETURN_IF_ERROR(About("input", input.name, shared.range.Read(shared.bytes.get(), copies_)));
    input.data = {shared.bytes.get(), size};
  }
  return absl::OkStatus();
}

void InferCall::Run() {
  std::unique_lock lock(mutex_);
  const bool cancelled = cancelled_;
  lock.unlock();
  if (cancelled) return Finish(absl::CancelledError("the request was cancelled"));
  if (const absl::Status read = ReadSharedInputs(); !read.ok()) return Finish(read);
  if (copies_.empty()) return Infer();
  copies_.Run([self = shared_from_this()](const absl::Status& copied) {
    if (!copied.ok()) return self->Finish(copied);
    self->endpoint_.copiers().Post([self] { self->Infer(); });
  });
}

void InferCall::Infer() {
  // Finish may let go of model_ before Infer returns.
  const std::shared_ptr<serving::Model> model = model_;
  serving::Cancel cancel = model->Infer(
      std::move(decoded_), [self = shared_from_this()](absl::StatusOr<serving::Outputs> outputs) {
        self->Answered(std::move(outputs));
      });
  std::unique_lock lock(mutex_);
  const bool withdraw = !outcome_ && cancelled_;
  if (!outcome_ && !cancelled_) cancel_.swap(cancel);
  lock.unlock();
  if (withdraw && cancel) cancel();
}

void InferCall::Answered(absl::StatusOr<serving::Outputs> outputs) {
  if (!outputs.ok()) return Finish(outputs.status());
  // Freeing the inputs takes time too, and gRPC copies the response on the thread that ends a call.
  uint64_t bytes = shared_input_bytes_;
  for (const v1::Tensor& tensor : *outputs) bytes += tensor.data().size();
  if (bytes <= kLargestQuickCopy) return Conclude(*outputs);
  endpoint_.copiers().Post(
      [self = shared_from_this(), held = *std::move(outputs)]() mutable { self->Conclude(held); });
}

void InferCall::Conclude(serving::Outputs& outputs) {
  const absl::Status encoded = Encode(outputs);
  if (!encoded.ok() || copies_.empty()) return Finish(encoded);
  copies_.Run(std::bind_front(&InferCall::Finish, shared_from_this()));
}

absl::Status InferCall::Encode(serving::Outputs& outputs) {
  response_.set_model_name(model_->name());
  response_.set_model_version(std::to_string(model_->version()));
  if (!request_.id().empty()) response_.set_id(request_.id());
  uint64_t bytes = 0;
  for (size_t index = 0; index < outputs.size(); ++index) {
    v1::Tensor& tensor = outputs[index];
    auto& described = *response_.add_outputs();
    if (index < deliveries_.size()) {
      RETURN_IF_ERROR(
          About("output", tensor.name(), Deliver(deliveries_[index], tensor, described)));
    }
    bytes += tensor.data().size();
    described.set_name(std::move(*tensor.mutable_name()));
    described.set_datatype(serving::ToProtocol(static_cast<DataType>(tensor.type())));
    described.mutable_shape()->Swap(tensor.mutable_shape());
    response_.add_raw_output_contents(std::move(*tensor.mutable_data()));
  }
  if (bytes <= control::kMaxInvokeOutputBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError("the outputs take " + FormatBytes(bytes) +
                                      ", and a response holds at most " +
                                      FormatBytes(control::kMaxInvokeOutputBytes));
}

absl::Status InferCall::Deliver(const Delivery& delivery, v1::Tensor& tensor,
                                inference::ModelInferResponse::InferOutputTensor& described) {
  if (delivery.classes > 0) {
    const auto& all_labels = model_->profile().labels;
    std::span<const std::string> labels;
    if (const auto found = all_labels.find(tensor.name()); found != all_labels.end()) {
      labels = found->second;
    }
    return Classify(tensor, delivery.classes, model_->config().max_batch_size() > 0, labels);
  }
  if (!delivery.range) return absl::OkStatus();
  // Taken out, so that the response does not keep its memory.
  const std::string& data = converted_.emplace_front(std::exchange(*tensor.mutable_data(), {}));
  RETURN_IF_ERROR(delivery.range->Write(data, copies_));
  // One that was written in place comes without its data.
  const uint64_t size =
      data.empty()
          ? CountElements({tensor.shape().data(), static_cast<size_t>(tensor.shape_size())}) *
                SizeOf(static_cast<DataType>(tensor.type()))
          : data.size();
  Parameters& parameters = *described.mutable_parameters();
  parameters["shared_memory_region"].set_string_param(delivery.range->region->name);
  parameters["shared_memory_byte_size"].set_int64_param(static_cast<int64_t>(size));
  if (delivery.range->offset != 0) {
    parameters["shared_memory_offset"].set_int64_param(
        static_cast<int64_t>(delivery.range->offset));
  }
  return absl::OkStatus();
}

void InferCall::Finish(const absl::Status& outcome) {
  // A client that is slow to read its answer should not keep a model or a region.
  model_.reset();
  converted_.clear();
  shared_inputs_.clear();
  deliveries_.clear();
  decoded_ = {};
  copies_ = {};
  share_.Release();

  std::unique_lock lock(mutex_);
  outcome_ = outcome;
  // It may hold the callback that holds this call.
  const serving::Cancel cancel = std::exchange(cancel_, nullptr);
  const Endpoint::Done done = std::exchange(done_, nullptr);
  lock.unlock();
  if (done) done(outcome);
}

}  // namespace shunter::api::kserve
