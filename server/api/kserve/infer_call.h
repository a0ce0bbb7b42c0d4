#pragma once

#include <forward_list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "server/api/kserve/endpoint.h"
#include "server/control/admission.h"
#include "server/serving/model.h"

namespace shunter::api::kserve {

// One inference, from the protocol's request to its response. Make it with make_shared. The
// request and the response must stay until its outcome is known, and it touches neither after. A
// stop waits for as long as it exists.
class InferCall : public std::enable_shared_from_this<InferCall> {
 public:
  InferCall(Endpoint& endpoint, const inference::ModelInferRequest& request,
            inference::ModelInferResponse& response, Time deadline = kNever)
      : endpoint_(endpoint),
        request_(request),
        response_(response),
        deadline_(deadline),
        share_(endpoint.region_input_budget()) {}

  // Gives the outcome if it is known already. `raw`, if there is any, stands in for the request's
  // raw_input_contents, and must stay as long.
  std::optional<absl::Status> Start(std::span<const std::string_view> raw = {});
  // After Start. `done` is called once: now, or on a thread that it must not block.
  void Then(Endpoint::Done done);
  // Makes the outcome come soon, unless a device has the work. Any thread, at any time.
  void Cancel();
  // After Start. Whether running it should cost too little for a cancellation to matter.
  bool cheap() const { return cheap_; }

 private:
  struct SharedInput {
    size_t index;
    RegionRange range;
    // Null if the model reads it in place.
    std::unique_ptr<char[]> bytes;
  };

  // What is asked for one output beyond its bytes.
  struct Delivery {
    uint64_t classes = 0;
    std::optional<RegionRange> range;
  };

  absl::Status Decode(std::span<const std::string_view> raw);
  absl::Status DecodeInputs(std::span<const std::string_view> raw);
  absl::Status DecodeInput(const inference::ModelInferRequest::InferInputTensor& tensor,
                           bool has_raw);
  absl::Status DecodeOutput(int index);
  absl::Status PlaceSharedTensors();
  absl::Status ReadSharedInputs();
  void Run();
  void Infer();
  void Answered(absl::StatusOr<serving::Outputs> outputs);
  absl::Status Encode(serving::Outputs& outputs);
  void Conclude(serving::Outputs& outputs);
  absl::Status Deliver(const Delivery& delivery, v1::Tensor& tensor,
                       inference::ModelInferResponse::InferOutputTensor& described);
  void Finish(const absl::Status& outcome);

  Endpoint& endpoint_;
  const inference::ModelInferRequest& request_;
  inference::ModelInferResponse& response_;
  const Time deadline_;
  control::Admission::Ticket ticket_;

  std::shared_ptr<serving::Model> model_;
  bool cheap_ = false;
  serving::Request decoded_;
  // A list, since decoded_ and copies_ have views of its elements.
  std::forward_list<std::string> converted_;
  std::vector<SharedInput> shared_inputs_;
  uint64_t shared_input_bytes_ = 0;
  ByteBudget::Share share_;
  // Empty, or one for each requested output.
  std::vector<Delivery> deliveries_;
  // Out of CUDA regions before the call, and into them after it.
  control::Copies copies_;

  std::mutex mutex_;
  bool cancelled_ = false;
  serving::Cancel cancel_;
  std::optional<absl::Status> outcome_;
  Endpoint::Done done_;
};

}  // namespace shunter::api::kserve
