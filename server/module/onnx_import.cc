#include "server/module/onnx_import.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/onnx_type.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"
#include "server/module/onnx_signature.h"
#include "server/module/writer.h"
#include "shunter/internal/onnx.pb.h"

namespace shunter::module {
namespace {

namespace onnx = internal::onnx;
using Bytes = std::span<const std::byte>;
template <typename T>
using Repeated = google::protobuf::RepeatedPtrField<T>;

constexpr const char* kModelWeight = "model";

std::string ToModuleName(std::string_view name) {
  std::string result(name.substr(0, kMaxPublicNameLength));
  std::ranges::replace_if(
      result, [](char c) { return !absl::ascii_isalnum(c) && c != '.' && c != '-'; }, '_');
  if (result.empty()) return kModelWeight;
  if (!absl::ascii_isalnum(result.front())) result.front() = '_';
  return result;
}

std::string Declare(const onnx::Type::Axis& axis) {
  if (axis.has_value() && axis.value() >= 0) return absl::StrCat(axis.value());
  const std::string& name = axis.name();
  const bool usable = !name.empty() && name.size() <= kMaxPublicNameLength && name != kAnyRank &&
                      !FixedExtent(name) && std::ranges::all_of(name, absl::ascii_isprint);
  return usable ? name : "?";
}

absl::StatusOr<shunter::v1::Parameter> ToParameter(const onnx::Value& value) {
  const std::string& name = value.name();
  if (!google::protobuf::internal::IsStructurallyValidUTF8(name)) {
    return Invalid(Quote(name), " is not named in UTF-8");
  }
  if (!value.type().has_tensor()) return Invalid(Quote(name), " is not declared as a tensor");
  const onnx::Type::TensorType& tensor = value.type().tensor();
  const DataType type = FromOnnxType(tensor.element());
  if (type == DataType::kUnspecified) {
    return Invalid(Quote(name), " has ONNX element type ", tensor.element(),
                   ", which no request or response can carry");
  }
  shunter::v1::Parameter parameter;
  parameter.set_name(name);
  parameter.set_type(static_cast<shunter::v1::DataType>(type));
  if (!tensor.has_shape()) parameter.add_shape(std::string(kAnyRank));
  for (const auto& axis : tensor.shape().axis()) parameter.add_shape(Declare(axis));
  return parameter;
}

absl::Status ReadSignature(const onnx::Graph& graph, v1::EntryPoint& entry_point,
                           std::vector<std::string>& notes) {
  // Old models list their weights as inputs too.
  std::set<std::string_view> seen;
  for (const onnx::Tensor& tensor : graph.initializer()) seen.insert(tensor.name());
  for (const auto& sparse : graph.sparse_initializer()) seen.insert(sparse.values().name());
  for (const onnx::Value& input : graph.input()) {
    if (seen.contains(input.name())) continue;
    absl::StatusOr<shunter::v1::Parameter> parameter = ToParameter(input);
    if (!parameter.ok()) return Invalid("input ", parameter.status().message());
    *entry_point.add_inputs() = *std::move(parameter);
  }
  seen.clear();
  std::string last_fault = "the graph has no output";
  for (const onnx::Value& output : graph.output()) {
    if (!seen.insert(output.name()).second) continue;
    if (auto parameter = ToParameter(output); parameter.ok()) {
      *entry_point.add_outputs() = *std::move(parameter);
    } else {
      last_fault = absl::StrCat("output ", parameter.status().message());
      if (notes.size() < kMaxParameters) notes.push_back(last_fault + ", so it is left out");
    }
  }
  return entry_point.outputs().empty() ? Invalid(last_fault) : absl::OkStatus();
}

// ONNX Runtime takes external data from memory only for the main graph's initializers. It would
// look for any other in the worker's directory, so that is moved into the model.
class ExternalData {
 public:
  explicit ExternalData(const OnnxSource& source) : source_(source) {}

  absl::Status Gather(onnx::Model& model) {
    for (const onnx::Tensor& tensor : model.graph().initializer()) {
      if (tensor.data_location() != 1) continue;
      ASSIGN_OR_RETURN(const Part part, Locate(tensor));
      kept[part.location] = files_.at(part.location);
    }
    for (auto& function : *model.mutable_functions()) {
      RETURN_IF_ERROR(Embed(*function.mutable_node()));
    }
    RETURN_IF_ERROR(Embed(*model.mutable_graph()->mutable_sparse_initializer()));
    return Embed(*model.mutable_graph()->mutable_node());
  }

  // By location.
  std::map<std::string, Bytes> kept;
  bool model_changed = false;

 private:
  struct Part {
    std::string location;
    Bytes bytes;
  };

  absl::StatusOr<Bytes> Open(const std::string& location) {
    if (const auto known = files_.find(location); known != files_.end()) return known->second;
    const auto path = std::filesystem::path(location).lexically_normal();
    if (path.empty() || path.is_absolute() || *path.begin() == ".." ||
        location.find('\0') != std::string::npos) {
      return Invalid("it does not lie within the model's folder");
    }
    if (files_.size() + 1 >= kMaxWeights) return Invalid("the limit is ", kMaxWeights, " files");
    ASSIGN_OR_RETURN(const Bytes bytes, source_.read(path));
    return files_[location] = bytes;
  }

  absl::StatusOr<Part> Locate(const onnx::Tensor& tensor) {
    std::map<std::string, std::string> entries = {{"offset", "0"}};
    for (const auto& entry : tensor.external_data()) entries[entry.key()] = entry.value();
    const std::string& location = entries["location"];
    const std::string context = "the external data " + Quote(location);
    const absl::StatusOr<Bytes> file = Open(location);
    if (!file.ok()) return WithContext(file.status(), context);
    uint64_t offset = 0;
    uint64_t length = 0;
    if (!absl::SimpleAtoi(entries["offset"], &offset) ||
        (entries.contains("length") && !absl::SimpleAtoi(entries["length"], &length))) {
      return Invalid(context, ": the offset or length of ", Quote(tensor.name()), " is no number");
    }
    if (offset > file->size() || length > file->size() - offset) {
      return Invalid(context, " is cut short: it holds ", file->size(), " bytes, and ",
                     Quote(tensor.name()), " needs ", length, " at offset ", offset);
    }
    return Part{location, file->subspan(offset, length == 0 ? std::dynamic_extent : length)};
  }

  template <typename T>
  absl::Status Embed(Repeated<T>& all) {
    for (T& one : all) RETURN_IF_ERROR(Embed(one));
    return absl::OkStatus();
  }

  absl::Status Embed(onnx::Tensor& tensor) {
    if (tensor.data_location() != 1) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Part part, Locate(tensor));
    embedded_ += part.bytes.size();
    if (embedded_ + source_.model.size() > kMaxOnnxBytes) {
      return Invalid("the model and the external data of its subgraphs and attributes pass ",
                     FormatBytes(kMaxOnnxBytes), ", which is the limit");
    }
    tensor.set_raw_data(part.bytes.data(), part.bytes.size());
    tensor.clear_external_data();
    tensor.clear_data_location();
    model_changed = true;
    return absl::OkStatus();
  }

  absl::Status Embed(onnx::SparseTensor& sparse) {
    if (sparse.has_indices()) RETURN_IF_ERROR(Embed(*sparse.mutable_indices()));
    return sparse.has_values() ? Embed(*sparse.mutable_values()) : absl::OkStatus();
  }

  absl::Status Embed(onnx::Node& node) { return Embed(*node.mutable_attribute()); }

  // Protobuf's limit on nesting bounds the recursion.
  absl::Status Embed(onnx::Attribute& attribute) {
    if (attribute.has_tensor()) RETURN_IF_ERROR(Embed(*attribute.mutable_tensor()));
    if (attribute.has_graph()) RETURN_IF_ERROR(Embed(*attribute.mutable_graph()));
    if (attribute.has_sparse_tensor()) RETURN_IF_ERROR(Embed(*attribute.mutable_sparse_tensor()));
    RETURN_IF_ERROR(Embed(*attribute.mutable_sparse_tensors()));
    RETURN_IF_ERROR(Embed(*attribute.mutable_tensors()));
    return Embed(*attribute.mutable_graphs());
  }

  absl::Status Embed(onnx::Graph& graph) {
    RETURN_IF_ERROR(Embed(*graph.mutable_initializer()));
    RETURN_IF_ERROR(Embed(*graph.mutable_sparse_initializer()));
    return Embed(*graph.mutable_node());
  }

  const OnnxSource& source_;
  std::map<std::string, Bytes> files_;
  uint64_t embedded_ = 0;
};

absl::Status Parse(Bytes file, onnx::Model& model) {
  if (file.size() > kMaxOnnxBytes) {
    return Invalid("an ONNX file holds at most ", FormatBytes(kMaxOnnxBytes),
                   "; save its weights as external data");
  }
  // The operator sets come after the graph, so a file cut at any field's end lacks them.
  if (model.ParseFromArray(file.data(), static_cast<int>(file.size())) && model.has_graph() &&
      !model.opset_import().empty()) {
    return absl::OkStatus();
  }
  return Invalid("its ", file.size(), " bytes are not a whole ONNX model; it may be cut short");
}

}  // namespace

bool LooksLikeOnnx(Bytes file) {
  constexpr std::byte kIrVersionTag{0x08};
  return !file.empty() && file.front() == kIrVersionTag;
}

absl::StatusOr<std::shared_ptr<const Module>> ImportOnnx(const OnnxSource& source, int fd,
                                                         std::vector<std::string>& notes) {
  onnx::Model model;
  RETURN_IF_ERROR(Parse(source.model, model));
  v1::Manifest manifest;
  manifest.set_name(ToModuleName(source.name));
  manifest.set_producer("onnx");
  v1::EntryPoint& entry_point = *manifest.add_entry_points();
  entry_point.set_name("forward");
  RETURN_IF_ERROR(ReadSignature(model.graph(), entry_point, notes));
  ExternalData external(source);
  RETURN_IF_ERROR(external.Gather(model));
  const std::string rewritten = external.model_changed ? model.SerializeAsString() : "";

  Files files;
  const auto store = [&](const std::string& name, Bytes bytes) {
    v1::Weight& weight = *manifest.add_weights();
    weight.set_name(name);
    weight.mutable_data()->set_file(name);
    files[name] = bytes;
    return name;
  };
  entry_point.mutable_onnx()->set_weight(store(
      kModelWeight, external.model_changed ? std::as_bytes(std::span(rewritten)) : source.model));
  for (const auto& [location, bytes] : external.kept) {
    v1::Onnx::ExternalData& file = *entry_point.mutable_onnx()->add_external_data();
    file.set_location(location);
    file.set_weight(store(absl::StrCat("data ", files.size()), bytes));
  }
  return WriteModule(std::move(manifest), files, fd);
}

}  // namespace shunter::module
