#include "server/serving/ensemble.h"

#include <algorithm>
#include <mutex>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/serving/limits.h"
#include "server/serving/types.h"

namespace shunter::serving {
namespace {

using module::Invalid;
using Step = inference::ModelEnsembling::Step;
// By the ensemble's name for a tensor.
using Types = std::map<std::string, inference::DataType>;

absl::StatusOr<std::shared_ptr<Model>> FindStep(const FindModel& find, const Step& step) {
  if (step.model_version() < 0) return find(step.model_name(), "");
  auto model = find(step.model_name(), absl::StrCat(step.model_version()));
  // 0 is also what a step that names no version has.
  return model.ok() || step.model_version() > 0 ? model : find(step.model_name(), "");
}

std::string LabelOf(const Step& step) { return "step " + Quote(step.model_name()); }

bool HasInputs(const Step& step, const auto& tensors) {
  return std::all_of(step.input_map().begin(), step.input_map().end(),
                     [&](const auto& pair) { return tensors.contains(pair.second); });
}

// `path` leads here from the ensemble being loaded, and `seen` spares walking a model twice.
absl::Status CheckNesting(const inference::ModelConfig& config, const FindModel& find,
                          std::vector<std::string> path, std::set<const Model*>& seen) {
  path.push_back(config.name());
  for (const Step& step : config.ensemble_scheduling().step()) {
    if (step.model_name() == path.front() || path.size() > kMaxNesting) {
      return Invalid("the ensembles ", Printable(absl::StrJoin(path, " > ")), " > ",
                     Printable(step.model_name()), " form a cycle, or nest more than ", kMaxNesting,
                     " deep");
    }
    const auto model = FindStep(find, step);
    if (model.ok() && seen.insert(model->get()).second) {
      RETURN_IF_ERROR(CheckNesting((*model)->config(), find, path, seen));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckStep(const Step& step, const FindModel& find, Types& types) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, FindStep(find, step));
  Types inputs, outputs;
  for (const auto& input : model->config().input()) inputs[input.name()] = input.data_type();
  for (const auto& output : model->config().output()) outputs[output.name()] = output.data_type();
  for (const auto& [theirs, ours] : step.input_map()) {
    if (!inputs.contains(theirs)) return Invalid("the model has no input ", Quote(theirs));
    if (inputs[theirs] == types.at(ours)) continue;
    return Invalid(Quote(ours), " is ", inference::DataType_Name(types.at(ours)),
                   ", but the input ", Quote(theirs), " takes ",
                   inference::DataType_Name(inputs[theirs]));
  }
  for (const auto& [name, type] : inputs) {
    if (!step.input_map().contains(name)) return Invalid("input_map lacks the input ", Quote(name));
  }
  if (step.output_map().empty()) return Invalid("output_map is empty");
  for (const auto& [theirs, ours] : step.output_map()) {
    if (!outputs.contains(theirs)) return Invalid("the model has no output ", Quote(theirs));
    if (!types.emplace(ours, outputs[theirs]).second) return Invalid(Quote(ours), " is made twice");
  }
  return absl::OkStatus();
}

absl::Status CheckGraph(const inference::ModelConfig& config, const FindModel& find) {
  const auto& steps = config.ensemble_scheduling().step();
  if (steps.empty() || steps.size() > kMaxSteps) {
    return Invalid("ensemble_scheduling has ", steps.size(), " steps, expected 1 to ", kMaxSteps);
  }
  if (config.output().empty()) return Invalid("an ensemble must list its outputs");
  Types types;
  for (const auto& input : config.input()) types[input.name()] = input.data_type();
  std::vector<const Step*> left(steps.pointer_begin(), steps.pointer_end());
  while (!left.empty()) {
    const auto next =
        std::ranges::find_if(left, [&](auto* step) { return HasInputs(*step, types); });
    if (next == left.end()) {
      const auto& inputs = left.front()->input_map();
      const auto absent = std::find_if(inputs.begin(), inputs.end(), [&](const auto& pair) {
        return !types.contains(pair.second);
      });
      return Invalid(LabelOf(*left.front()), " needs ", Quote(absent->second),
                     ", which nothing makes, or only a cycle of steps does");
    }
    RETURN_IF_ERROR(WithContext(CheckStep(**next, find, types), LabelOf(**next)));
    left.erase(next);
  }
  for (const auto& output : config.output()) {
    const auto made = types.find(output.name());
    if (made == types.end()) return Invalid("no step makes the output ", Quote(output.name()));
    if (made->second == output.data_type()) continue;
    return Invalid("output ", Quote(output.name()), " is ",
                   inference::DataType_Name(output.data_type()), ", but its step makes ",
                   inference::DataType_Name(made->second));
  }
  return absl::OkStatus();
}

// One request's way through the steps.
class Flow : public std::enable_shared_from_this<Flow> {
 public:
  using Ended = std::function<void(absl::StatusOr<Outputs>)>;

  // `ended` keeps the configuration and `find` alive.
  Flow(const inference::ModelConfig& config, const FindModel& find, TaskRunner& runner,
       Request request, Ended ended)
      : find_(find), runner_(runner), request_(std::move(request)), ended_(std::move(ended)) {
    for (const control::Input& input : request_.inputs) tensors_[input.name] = input;
    needed_.insert(request_.outputs.begin(), request_.outputs.end());
    const auto is_needed = [&](const auto& pair) { return needed_.contains(pair.second); };
    for (size_t found = SIZE_MAX; std::exchange(found, waiting_.size()) != waiting_.size();) {
      for (const Step& step : config.ensemble_scheduling().step()) {
        if (std::none_of(step.output_map().begin(), step.output_map().end(), is_needed)) continue;
        waiting_.insert(&step);
        for (const auto& [theirs, ours] : step.input_map()) needed_.insert(ours);
      }
    }
  }

  // Starts the steps that have their inputs, or ends the request once none is running.
  void Advance() {
    std::unique_lock lock(mutex_);
    std::vector<std::pair<const Step*, Request>> ready;
    std::erase_if(waiting_, [&](const Step* step) {
      if (!failure_.ok() || !HasInputs(*step, tensors_)) return false;
      ready.emplace_back(step, RequestFor(*step));
      return true;
    });
    running_ += ready.size();
    const Ended ended = running_ == 0 ? std::exchange(ended_, nullptr) : nullptr;
    const absl::Status failure = failure_;
    lock.unlock();
    if (ended) return ended(failure.ok() ? absl::StatusOr<Outputs>(TakeOutputs()) : failure);
    for (auto& [step, request] : ready) Start(*step, std::move(request));
  }

  void Withdraw() {
    std::unique_lock lock(mutex_);
    failure_.Update(absl::CancelledError("the call was cancelled"));
    const std::vector<Cancel> cancels = cancels_;
    lock.unlock();
    for (const Cancel& cancel : cancels) cancel();
  }

 private:
  Request RequestFor(const Step& step) const {
    Request request = {.priority = request_.priority,
                       .timeout_microseconds = request_.timeout_microseconds,
                       .tenant = request_.tenant,
                       .deadline = request_.deadline,
                       .admitted = request_.admitted};
    for (const auto& [theirs, ours] : step.input_map()) {
      request.inputs.emplace_back(tensors_.at(ours)).name = theirs;
    }
    for (const auto& [theirs, ours] : step.output_map()) {
      if (needed_.contains(ours)) request.outputs.emplace_back(theirs);
    }
    return request;
  }

  void Start(const Step& step, Request request) {
    const auto model = FindStep(find_, step);
    if (!model.ok()) return Take(step, model.status());
    Cancel cancel = (*model)->Infer(
        std::move(request), std::bind_front(&Flow::Take, shared_from_this(), std::cref(step)));
    const std::lock_guard lock(mutex_);
    if (cancel) cancels_.push_back(std::move(cancel));
  }

  void Take(const Step& step, absl::StatusOr<Outputs> outputs) {
    std::unique_lock lock(mutex_);
    failure_.Update(WithContext(outputs.status(), LabelOf(step)));
    for (size_t i = 0; outputs.ok() && i < outputs->size(); ++i) {
      const std::string& name = step.output_map().at((*outputs)[i].name());
      const v1::Tensor& made = made_[name] = std::move((*outputs)[i]);
      tensors_[name] = {name, static_cast<DataType>(made.type()),
                        Shape(made.shape().begin(), made.shape().end()), made.data()};
    }
    --running_;
    lock.unlock();
    runner_.Post([self = shared_from_this()] { self->Advance(); });
  }

  Outputs TakeOutputs() {
    Outputs outputs;
    for (const std::string_view name : request_.outputs) {
      v1::Tensor& output = outputs.emplace_back(std::move(made_[name]));
      output.set_name(name.data(), name.size());
      if (output.type() != v1::DATA_TYPE_UNSPECIFIED) continue;
      // One of the ensemble's own inputs.
      const control::Input& input = tensors_.at(name);
      output.set_type(static_cast<v1::DataType>(input.type));
      output.mutable_shape()->Add(input.shape.begin(), input.shape.end());
      output.set_data(input.data.data(), input.data.size());
    }
    return outputs;
  }

  const FindModel& find_;
  TaskRunner& runner_;
  const Request request_;
  std::set<std::string_view> needed_;

  std::mutex mutex_;
  Ended ended_;
  std::set<const Step*> waiting_;
  size_t running_ = 0;
  std::map<std::string_view, control::Input> tensors_;
  std::map<std::string_view, v1::Tensor> made_;
  std::vector<Cancel> cancels_;
  absl::Status failure_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Ensemble>> Ensemble::Create(std::shared_ptr<Profile> profile,
                                                           FindModel find, TaskRunner& runner) {
  profile->config.set_platform("ensemble");
  std::set<const Model*> seen;
  RETURN_IF_ERROR(CheckNesting(profile->config, find, {}, seen));
  RETURN_IF_ERROR(CheckGraph(profile->config, find));
  return std::make_shared<Ensemble>(std::move(profile), std::move(find), runner);
}

bool Ensemble::Quarantined() const {
  std::vector<std::shared_ptr<const Model>> left = {shared_from_this()};
  std::set<std::pair<std::string, int64_t>> seen;
  while (!left.empty()) {
    const std::shared_ptr<const Model> model = std::move(left.back());
    left.pop_back();
    if (!model->config().has_ensemble_scheduling() && model->Quarantined()) return true;
    for (const Step& step : model->config().ensemble_scheduling().step()) {
      if (!seen.emplace(step.model_name(), step.model_version()).second) continue;
      if (auto found = FindStep(find_, step); found.ok()) left.push_back(*std::move(found));
    }
  }
  return false;
}

Cancel Ensemble::Run(Request request, Ran ran) {
  // A step that is not needed, or that follows a failure, would miss a call and never know.
  if (request.sequence) {
    ran(absl::UnimplementedError("an ensemble cannot take a sequence; call its models themselves"),
        {});
    return nullptr;
  }
  const auto flow = std::make_shared<Flow>(
      config(), find_, runner_, std::move(request),
      [ran = std::move(ran), start = Clock::now()](absl::StatusOr<Outputs> outputs) {
        ran(std::move(outputs), {.computing = Clock::now() - start});
      });
  flow->Advance();
  return [weak = std::weak_ptr(flow)] {
    if (const auto running = weak.lock()) running->Withdraw();
  };
}

}  // namespace shunter::serving
