#include "server/serving/config.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"
#include "server/module/onnx_signature.h"
#include "server/serving/limits.h"
#include "server/serving/types.h"

namespace shunter::serving {
namespace {

using google::protobuf::FieldDescriptor;
using module::Invalid;
using Parameters = google::protobuf::RepeatedPtrField<v1::Parameter>;

// Triton's, for a model that asks for batching and gives no size.
constexpr int32_t kUsualBatchSize = 4;

// A setting is honoured with all that is in it, unless some of that is listed too.
constexpr auto kHonoured = std::to_array<std::string_view>(
    {"name",
     "platform",
     "backend",
     "version_policy",
     "max_batch_size",
     "default_model_filename",
     "model_warmup",
     "model_transaction_policy",
     "input.name",
     "input.data_type",
     "input.dims",
     "input.reshape",
     "input.format",
     "output.name",
     "output.data_type",
     "output.dims",
     "output.reshape",
     "output.label_filename",
     "instance_group.name",
     "instance_group.kind",
     "instance_group.count",
     "instance_group.gpus",
     "dynamic_batching.preferred_batch_size",
     "dynamic_batching.max_queue_delay_microseconds",
     "dynamic_batching.preserve_ordering",
     "dynamic_batching.priority_levels",
     "dynamic_batching.default_priority_level",
     "dynamic_batching.default_queue_policy.default_timeout_microseconds",
     "dynamic_batching.default_queue_policy.allow_timeout_override",
     "sequence_batching.max_sequence_idle_microseconds",
     "ensemble_scheduling.step.model_name",
     "ensemble_scheduling.step.model_version",
     "ensemble_scheduling.step.input_map",
     "ensemble_scheduling.step.output_map"});

void FindIgnored(const google::protobuf::Message& message, const std::string& prefix,
                 std::set<std::string>& ignored) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const std::string path = prefix + field->name();
    const std::string within = path + ".";
    if (std::ranges::count(kHonoured, path) > 0) continue;
    if (std::ranges::none_of(kHonoured, [&](auto known) { return known.starts_with(within); })) {
      ignored.insert(path);
    } else if (!field->is_repeated()) {
      FindIgnored(reflection.GetMessage(message, field), within, ignored);
    } else {
      for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
        FindIgnored(reflection.GetRepeatedMessage(message, field, i), within, ignored);
      }
    }
  }
}

// The variable axes, and the elements in the rest.
absl::StatusOr<std::pair<int, uint64_t>> Measure(
    const google::protobuf::RepeatedField<int64_t>& dims) {
  if (dims.size() > kMaxOnnxRank)
    return Invalid("rank is ", dims.size(), "; the limit is ", kMaxOnnxRank);
  Shape fixed;
  for (const int64_t extent : dims) {
    if (extent < -1) return Invalid("dims has ", extent, "; use -1 for an axis of any size");
    if (extent >= 0) fixed.push_back(extent);
  }
  ASSIGN_OR_RETURN(const uint64_t elements, module::DenseSize(DataType::kU8, fixed));
  return std::pair<int, uint64_t>(dims.size() - fixed.size(), elements);
}

absl::Status CheckTensor(const auto& tensor) {
  if (FromConfig(tensor.data_type()) == DataType::kUnspecified)
    return Invalid("data_type is missing");
  ASSIGN_OR_RETURN(const auto size, Measure(tensor.dims()));
  if (!tensor.has_reshape()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto reshaped, Measure(tensor.reshape().shape()));
  if (size == reshaped) return absl::OkStatus();
  return Invalid("reshape [", absl::StrJoin(tensor.reshape().shape(), ","),
                 "] does not hold the same elements as dims [", absl::StrJoin(tensor.dims(), ","),
                 "]");
}

absl::Status CheckTensors(const char* noun, const auto& tensors) {
  if (tensors.size() > module::kMaxParameters) {
    return Invalid("the ", noun, " count is ", tensors.size(), "; the limit is ",
                   module::kMaxParameters);
  }
  std::set<std::string_view> names;
  for (const auto& tensor : tensors) {
    const bool fresh = names.insert(tensor.name()).second;
    RETURN_IF_ERROR(WithContext(fresh ? CheckTensor(tensor) : Invalid("it is listed twice"),
                                absl::StrCat(noun, " ", Quote(tensor.name()))));
  }
  return absl::OkStatus();
}

absl::Status CheckBatching(const inference::ModelDynamicBatching& batching) {
  if (batching.preferred_batch_size_size() > kMaxPreferredSizes) {
    return Invalid("preferred_batch_size has ", batching.preferred_batch_size_size(),
                   " sizes; the limit is ", kMaxPreferredSizes);
  }
  if (batching.max_queue_delay_microseconds() > kMaxDelayMicroseconds) {
    return Invalid("max_queue_delay_microseconds is ", batching.max_queue_delay_microseconds(),
                   "; the limit is ", kMaxDelayMicroseconds);
  }
  const uint64_t usual = batching.default_priority_level();
  if (batching.priority_levels() > 0 && (usual < 1 || usual > batching.priority_levels())) {
    return Invalid("default_priority_level is ", usual, ", expected 1 to priority_levels");
  }
  return absl::OkStatus();
}

absl::Status CheckSequences(const inference::ModelSequenceBatching& sequences) {
  // Ignoring these would give wrong answers.
  if (!sequences.control_input().empty() || !sequences.state().empty() ||
      sequences.iterative_sequence()) {
    return absl::UnimplementedError(
        "sequence_batching's control_input, state and iterative_sequence are not supported: a "
        "module declares its own state");
  }
  if (sequences.max_sequence_idle_microseconds() <= kMaxSequenceIdleMicroseconds) {
    return absl::OkStatus();
  }
  return Invalid("max_sequence_idle_microseconds is ", sequences.max_sequence_idle_microseconds(),
                 "; the limit is ", kMaxSequenceIdleMicroseconds);
}

Shape DimsOf(const v1::Parameter& parameter) {
  Shape dims;
  for (const std::string& axis : parameter.shape()) {
    dims.push_back(module::FixedExtent(axis).value_or(-1));
  }
  if (!parameter.length().empty()) dims.front() = -1;
  return dims;
}

bool HasBatchAxis(const v1::Parameter& parameter) {
  return !parameter.shape().empty() && !module::FixedExtent(parameter.shape(0));
}

absl::Status Compare(auto& tensor, const v1::Parameter& parameter, bool batched) {
  const auto type = static_cast<DataType>(parameter.type());
  if (FromConfig(tensor.data_type()) != type) {
    return Invalid("data_type is ", inference::DataType_Name(tensor.data_type()),
                   ", but the model has ", inference::DataType_Name(ToConfig(type)));
  }
  if (!module::HasRank(parameter)) return absl::OkStatus();
  const Shape real = DimsOf(parameter);
  // Triton has no scalars, so its configurations give one a single axis.
  if (real.size() == (batched ? 1 : 0) && tensor.dims_size() == 1 && tensor.dims(0) == 1)
    tensor.mutable_reshape();
  const auto& dims = tensor.has_reshape() ? tensor.reshape().shape() : tensor.dims();
  Shape given(batched ? 1 : 0, -1);
  given.insert(given.end(), dims.begin(), dims.end());
  const auto agree = [](int64_t one, int64_t other) {
    return one < 0 || other < 0 || one == other;
  };
  if (std::ranges::equal(given, real, agree)) return absl::OkStatus();
  return Invalid("dims make it [", absl::StrJoin(given, ","), "]",
                 batched ? " with the batch axis" : "", ", but the model has [",
                 absl::StrJoin(real, ","), "]");
}

// A list that the configuration gives is kept, so it can hide outputs.
absl::Status CompleteTensors(const char* noun, const Parameters& parameters, bool add_missing,
                             auto& tensors, Profile& profile) {
  const bool batched = profile.config.max_batch_size() > 0;
  for (const v1::Parameter& parameter : parameters) {
    const auto named = [&](const auto& tensor) { return tensor.name() == parameter.name(); };
    if (!add_missing || std::any_of(tensors.begin(), tensors.end(), named)) continue;
    auto& tensor = *tensors.Add();
    tensor.set_name(parameter.name());
    tensor.set_data_type(ToConfig(static_cast<DataType>(parameter.type())));
    const Shape dims = DimsOf(parameter);
    const bool skip = batched && module::HasRank(parameter) && !dims.empty();
    tensor.mutable_dims()->Add(dims.begin() + (skip ? 1 : 0), dims.end());
    if (!module::HasRank(parameter)) profile.any_rank.insert(parameter.name());
  }
  for (auto& tensor : tensors) {
    const std::string name = absl::StrCat(noun, " ", Quote(tensor.name()));
    const auto parameter = std::find_if(parameters.begin(), parameters.end(), [&](const auto& one) {
      return one.name() == tensor.name();
    });
    if (parameter == parameters.end()) {
      const auto add = [](std::string* out, const auto& one) { *out += Quote(one.name()); };
      return Invalid("the model has no ", name, "; it has ", absl::StrJoin(parameters, ", ", add));
    }
    if (batched && !HasBatchAxis(*parameter)) {
      return Invalid("max_batch_size is above 0, but the first axis of ", name, ", [",
                     absl::StrJoin(parameter->shape(), ","), "], cannot vary");
    }
    RETURN_IF_ERROR(WithContext(Compare(tensor, *parameter, batched), name));
  }
  return absl::OkStatus();
}

absl::Status CheckBatchSizes(const module::EntryPoint& entry_point,
                             const inference::ModelConfig& config) {
  const int32_t most = config.max_batch_size();
  for (const int32_t size : config.dynamic_batching().preferred_batch_size()) {
    if (size >= 1 && size <= most) continue;
    return Invalid("preferred_batch_size is ", size, ", expected 1 to max_batch_size, ", most);
  }
  if (entry_point.onnx() || most == 0) return absl::OkStatus();
  const std::optional<uint32_t> axis = entry_point.FindRowDimension();
  if (!axis) {
    return Invalid(
        "max_batch_size needs one dimension as the first axis of every input and output");
  }
  const v1::Dimension& dimension = entry_point.manifest().dimensions(static_cast<int>(*axis));
  if (most <= dimension.max()) return absl::OkStatus();
  return Invalid("max_batch_size is ", most, ", but the module's ", Quote(dimension.name()),
                 " goes up to ", dimension.max());
}

}  // namespace

std::vector<std::string> ListIgnored(const inference::ModelConfig& config) {
  std::set<std::string> ignored;
  FindIgnored(config, "", ignored);
  if (config.has_ensemble_scheduling() && !config.instance_group().empty()) {
    ignored.insert("instance_group");
  }
  return {ignored.begin(), ignored.end()};
}

absl::Status CheckConfig(const inference::ModelConfig& config) {
  RETURN_IF_ERROR(CheckSequences(config.sequence_batching()));
  // Ignoring it would give wrong answers.
  if (config.model_transaction_policy().decoupled()) {
    return absl::UnimplementedError("decoupled is not supported: each request has one response");
  }
  if (config.max_batch_size() < 0 || config.max_batch_size() > kMaxBatchSize) {
    return Invalid("max_batch_size is ", config.max_batch_size(), ", expected 0 to ",
                   kMaxBatchSize);
  }
  RETURN_IF_ERROR(CheckTensors("input", config.input()));
  RETURN_IF_ERROR(CheckTensors("output", config.output()));
  return CheckBatching(config.dynamic_batching());
}

absl::Status CompleteProfile(const module::EntryPoint& entry_point, Profile& profile,
                             std::vector<std::string>& ignored) {
  inference::ModelConfig& config = profile.config;
  const module::v1::EntryPoint& signature = entry_point.manifest();
  const char* const platform = entry_point.onnx() ? "onnxruntime_onnx" : "shunter";
  const char* const backend = entry_point.onnx() ? "onnxruntime" : "shunter";
  if (!config.platform().empty() && config.platform() != platform) {
    ignored.push_back("platform " + Quote(config.platform()));
  }
  if (!config.backend().empty() && config.backend() != backend) {
    ignored.push_back("backend " + Quote(config.backend()));
  }
  config.set_platform(platform);
  config.set_backend(backend);
  if (config.has_dynamic_batching() && config.max_batch_size() == 0) {
    if (config.input().empty() && config.output().empty() &&
        std::ranges::all_of(signature.inputs(), HasBatchAxis) &&
        std::ranges::all_of(signature.outputs(), HasBatchAxis)) {
      config.set_max_batch_size(kUsualBatchSize);
    } else {
      ignored.emplace_back("dynamic_batching (max_batch_size is 0)");
      config.clear_dynamic_batching();
    }
  }
  Parameters outputs;
  for (const v1::Parameter& output : signature.outputs()) {
    if (!output.state()) *outputs.Add() = output;
  }
  if (config.has_sequence_batching() && outputs.size() == signature.outputs_size()) {
    return Invalid("sequence_batching is set, but the model keeps no state");
  }
  // An ONNX input that has an initializer keeps that value.
  auto& inputs = *config.mutable_input();
  inputs.erase(std::remove_if(inputs.begin(), inputs.end(),
                              [&](const auto& input) {
                                return input.optional() &&
                                       std::ranges::count(signature.inputs(), input.name(),
                                                          &v1::Parameter::name) == 0;
                              }),
               inputs.end());
  RETURN_IF_ERROR(
      CompleteTensors("input", signature.inputs(), true, *config.mutable_input(), profile));
  RETURN_IF_ERROR(CompleteTensors("output", outputs, config.output().empty(),
                                  *config.mutable_output(), profile));
  return CheckBatchSizes(entry_point, config);
}

}  // namespace shunter::serving
