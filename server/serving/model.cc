#include "server/serving/model.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/entry_point.h"
#include "server/module/invalid.h"
#include "server/serving/types.h"

namespace shunter::serving {
namespace {

using Dims = google::protobuf::RepeatedField<int64_t>;
using module::Invalid;

template <typename Tensors>
const typename Tensors::value_type* FindTensor(const Tensors& tensors, std::string_view name) {
  const auto found = std::find_if(tensors.begin(), tensors.end(),
                                  [&](const auto& tensor) { return tensor.name() == name; });
  return found == tensors.end() ? nullptr : &*found;
}

absl::Status Unknown(const char* noun, std::string_view name, const auto& tensors) {
  const auto add = [](std::string* out, const auto& tensor) { *out += Quote(tensor.name()); };
  return Invalid("there is no ", noun, " ", Quote(name), "; it has ",
                 tensors.empty() ? "none" : absl::StrJoin(tensors, ", ", add));
}

bool Fits(const Dims& dims, std::span<const int64_t> shape) {
  return std::ranges::equal(dims, shape, [](int64_t declared, int64_t given) {
    return declared < 0 || declared == given;
  });
}

// `shape`, past `batch_axes`, fits `from`. Its variable extents carry over in order.
Shape Reshape(std::span<const int64_t> shape, size_t batch_axes, const Dims& from, const Dims& to) {
  Shape result(shape.begin(), shape.begin() + static_cast<ptrdiff_t>(batch_axes));
  int axis = 0;
  for (const int64_t extent : to) {
    while (extent < 0 && from[axis] >= 0) ++axis;
    result.push_back(extent < 0 ? shape[batch_axes + axis++] : extent);
  }
  return result;
}

absl::Status CheckInput(const Profile& profile, const inference::ModelInput& declared,
                        control::Input& input) {
  const int32_t max_batch_size = profile.config.max_batch_size();
  const size_t batch_axes = max_batch_size > 0 ? 1 : 0;
  Shape& shape = input.shape;
  const auto name = [&] { return "input " + Quote(input.name); };
  if (input.type != FromConfig(declared.data_type())) {
    return Invalid(name(), " is ", ToProtocol(input.type), ", expected ",
                   ToProtocol(FromConfig(declared.data_type())));
  }
  if (shape.size() > kMaxOnnxRank) {
    return Invalid(name(), " has rank ", shape.size(), "; the limit is ", kMaxOnnxRank);
  }
  if (const auto size = module::DenseSize(input.type, shape); !size.ok()) {
    return WithContext(size.status(), name());
  }
  // Triton has no scalars, so its clients send one as a vector.
  if (declared.dims().empty() && shape.size() == batch_axes + 1 && shape.back() == 1)
    shape.pop_back();
  if (shape.size() < batch_axes || !(Fits(declared.dims(), std::span(shape).subspan(batch_axes)) ||
                                     profile.any_rank.contains(input.name))) {
    Shape expected(batch_axes, -1);
    expected.insert(expected.end(), declared.dims().begin(), declared.dims().end());
    return Invalid(name(), " has shape [", absl::StrJoin(shape, ","), "], expected [",
                   absl::StrJoin(expected, ","), "]");
  }
  if (batch_axes > 0 && shape.front() > max_batch_size) {
    return Invalid(name(), " has a batch size of ", shape.front(), "; max_batch_size is ",
                   max_batch_size);
  }
  if (declared.has_reshape()) {
    shape = Reshape(shape, batch_axes, declared.dims(), declared.reshape().shape());
  }
  return absl::OkStatus();
}

// Returns its rows.
absl::StatusOr<uint64_t> CheckRequest(const Profile& profile, Request& request) {
  const inference::ModelConfig& config = profile.config;
  const bool batched = config.max_batch_size() > 0 && !request.inputs.empty();
  for (control::Input& input : request.inputs) {
    const control::Input& first = request.inputs.front();
    const inference::ModelInput* declared = FindTensor(config.input(), input.name);
    if (declared == nullptr) return Unknown("input", input.name, config.input());
    if (&*std::ranges::find(request.inputs, input.name, &control::Input::name) != &input) {
      return Invalid("input ", Quote(input.name), " is given twice");
    }
    RETURN_IF_ERROR(CheckInput(profile, *declared, input));
    if (batched && input.shape.front() != first.shape.front()) {
      return Invalid("input ", Quote(input.name), " has a batch size of ", input.shape.front(),
                     ", but ", Quote(first.name), " has ", first.shape.front());
    }
  }
  for (const inference::ModelInput& declared : config.input()) {
    if (std::ranges::count(request.inputs, declared.name(), &control::Input::name) > 0) continue;
    return Invalid("input ", Quote(declared.name()), " is missing");
  }
  for (const std::string_view& name : request.outputs) {
    if (FindTensor(config.output(), name) == nullptr) {
      return Unknown("output", name, config.output());
    }
    if (&*std::ranges::find(request.outputs, name) != &name) {
      return Invalid("output ", Quote(name), " is requested twice");
    }
  }
  if (request.outputs.empty()) {
    for (const auto& output : config.output()) request.outputs.emplace_back(output.name());
  }
  return batched ? request.inputs.front().shape.front() : 1;
}

absl::Status ReshapeOutputs(const inference::ModelConfig& config, Outputs& outputs) {
  const size_t batch_axes = config.max_batch_size() > 0 ? 1 : 0;
  for (v1::Tensor& output : outputs) {
    const inference::ModelOutput& declared = *FindTensor(config.output(), output.name());
    if (!declared.has_reshape()) continue;
    const Dims& from = declared.reshape().shape();
    const std::span shape(output.shape().data(), output.shape().size());
    if (shape.size() < batch_axes || !Fits(from, shape.subspan(batch_axes))) {
      return absl::FailedPreconditionError(
          absl::StrCat("output ", Quote(output.name()), " came out as [", absl::StrJoin(shape, ","),
                       "], which does not fit its reshape, [", absl::StrJoin(from, ","), "]"));
    }
    const Shape reshaped = Reshape(shape, batch_axes, from, declared.dims());
    output.mutable_shape()->Assign(reshaped.begin(), reshaped.end());
  }
  return absl::OkStatus();
}

}  // namespace

Cancel Model::Infer(Request request, Answered answered) {
  const Time start = Clock::now();
  const absl::StatusOr<uint64_t> rows = CheckRequest(*profile_, request);
  if (!rows.ok()) {
    profile_->statistics.CountFailure(Clock::now() - start);
    answered(WithContext(rows.status(), "model " + Quote(name())));
    return nullptr;
  }
  return Run(std::move(request),
             [self = shared_from_this(), start, rows = *rows, answered = std::move(answered)](
                 absl::StatusOr<Outputs> outputs, const Statistics::Execution& execution) {
               const absl::Status status =
                   outputs.ok() ? ReshapeOutputs(self->config(), *outputs) : outputs.status();
               Statistics& statistics = self->profile_->statistics;
               if (!status.ok()) {
                 statistics.CountFailure(Clock::now() - start);
                 return answered(status);
               }
               statistics.CountSuccess(rows, Clock::now() - start, execution);
               answered(std::move(outputs));
             });
}

}  // namespace shunter::serving
