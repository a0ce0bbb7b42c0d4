#pragma once

#include <forward_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "inference/grpc_service.pb.h"
#include "server/api/kserve/json_reader.h"

namespace shunter::api::kserve {

// The body of an HTTP inference request, in the form that InferCall takes. It has views of the
// body, which must outlive it. Call one of the two Read methods, once.
class RestRequest {
 public:
  // `binary` holds the inputs that have a binary_data_size, in order.
  absl::Status Read(std::string_view json, std::string_view binary);
  // A body with no JSON at all: the bytes of the model's one input, whose shape follows from them.
  absl::Status ReadBare(std::string_view body, const inference::ModelConfig& config);

  inference::ModelInferRequest& message() { return message_; }
  // One for each input that is not in shared memory.
  const std::vector<std::string_view>& raw() const { return raw_; }

 private:
  using Input = inference::ModelInferRequest::InferInputTensor;

  absl::Status ReadInput(JsonReader& reader);
  absl::Status ReadOutput(JsonReader& reader);
  // `data` is where the input's array is in the JSON, if it has one.
  absl::Status FindBytes(const Input& input, std::optional<size_t> data);

  std::string_view json_;
  // What no input has taken yet.
  std::string_view binary_;
  inference::ModelInferRequest message_;
  std::vector<std::string_view> raw_;
  // A list, since raw_ has views of its elements.
  std::forward_list<std::string> decoded_;
  uint64_t decoded_bytes_ = 0;
};

}  // namespace shunter::api::kserve
