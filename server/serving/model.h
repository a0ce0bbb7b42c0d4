#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "inference/model_config.pb.h"
#include "server/control/call.h"
#include "server/serving/statistics.h"
#include "shunter/v1/shunter.pb.h"

namespace shunter::serving {

// All that it points to stays valid until it is answered.
struct Request {
  // Sets the model's default aside.
  static constexpr uint64_t kNoTimeout = UINT64_MAX;

  std::vector<control::Input> inputs;
  // The outputs to return, in this order. None means all.
  std::vector<std::string_view> outputs;
  // As in control::Call. With any place, `device` is where all are, and the model Binds there.
  std::vector<control::Place> output_places;
  std::string_view device;
  // Triton's: 1 is the most urgent, and 0 is the model's default.
  uint64_t priority = 0;
  // The longest that it may wait to start. 0 is the model's default.
  uint64_t timeout_microseconds = 0;
  std::optional<control::Sequence> sequence;
  // As in control::Call.
  uint32_t tenant = 0;
  Time deadline = kNever;
  bool admitted = false;
};

using Outputs = std::vector<v1::Tensor>;
// Called exactly once, perhaps before Infer returns. It may run on a worker's reading thread, so it
// must not block.
using Answered = std::function<void(absl::StatusOr<Outputs>)>;
// Withdraws a request that has not reached its device, or is in a loop. Harmless at any time; may
// be null.
using Cancel = std::function<void()>;

// What a model's callers see of it.
struct Profile {
  int64_t version = 1;
  // Complete: it has the name, the platform, and every input and output. Where max_batch_size is
  // above 0, `dims` leave out the batch axis.
  inference::ModelConfig config;
  // Inputs and outputs that the model gives no rank. Their `dims` are [-1].
  std::set<std::string, std::less<>> any_rank;
  // By output: the lines of its label_filename.
  std::map<std::string, std::vector<std::string>, std::less<>> labels;
  Statistics statistics;
};

// One version of a model, as KServe's clients know it. A request holds it, so one that has been
// replaced goes when its last request ends. Thread-safe.
class Model : public std::enable_shared_from_this<Model> {
 public:
  explicit Model(std::shared_ptr<Profile> profile) : profile_(std::move(profile)) {}
  virtual ~Model() = default;

  const std::string& name() const { return profile_->config.name(); }
  int64_t version() const { return profile_->version; }
  const inference::ModelConfig& config() const { return profile_->config; }
  Profile& profile() const { return *profile_; }

  // Whether it can run on this device, and use tensors that are there already.
  virtual bool Binds(const std::string& /*device*/) const { return false; }

  // Whether one request's values can make it take far longer than the last.
  virtual bool MayLoop() const { return true; }

  // Whether every device that could run it refuses to, for the crashes that it has caused.
  virtual bool Quarantined() const { return false; }

  // Checks everything about the request: names, types, shapes and sizes. Counts it, too.
  Cancel Infer(Request request, Answered answered);

 protected:
  using Ran = std::function<void(absl::StatusOr<Outputs>, const Statistics::Execution&)>;

  // The request fits the configuration, has been reshaped, and lists its outputs.
  virtual Cancel Run(Request request, Ran ran) = 0;

 private:
  const std::shared_ptr<Profile> profile_;
};

}  // namespace shunter::serving
