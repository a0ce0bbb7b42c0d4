#include "server/serving/warmup.h"

#include <algorithm>
#include <deque>
#include <future>
#include <random>

#include "base/status.h"
#include "server/module/entry_point.h"
#include "server/module/invalid.h"
#include "server/serving/layout.h"
#include "server/serving/limits.h"
#include "server/serving/types.h"

namespace shunter::serving {
namespace {

using module::Invalid;

// Floats come out finite and small, and integers as 0 or 1, so that they are good as indices.
void Randomize(DataType type, std::string& data) {
  std::minstd_rand random;
  const bool floats = type >= DataType::kF16;
  for (size_t i = 0; i < data.size(); i += floats ? 1 : SizeOf(type)) {
    data[i] = static_cast<char>(random() % (floats ? 60 : 2));
  }
}

// `room` is what is left of the sample's limit.
absl::StatusOr<std::string> MakeData(const inference::ModelWarmup::Input& sample,
                                     const control::Input& input, uint64_t rows,
                                     const std::filesystem::path& folder, uint64_t room,
                                     Watch& watch) {
  if (input.type == DataType::kUnspecified) return Invalid("data_type is missing");
  const bool strings = input.type == DataType::kString;
  // An empty string is its length alone.
  ASSIGN_OR_RETURN(const uint64_t size,
                   module::DenseSize(strings ? DataType::kU32 : input.type, input.shape));
  if (size > room) return Invalid("the sample passes the limit of ", FormatBytes(kMaxWarmupBytes));
  if (!sample.has_input_data_file()) {
    std::string data(size, '\0');
    if (sample.random_data() && !strings) Randomize(input.type, data);
    return data;
  }
  ASSIGN_OR_RETURN(const std::filesystem::path file,
                   Within(folder / "warmup", sample.input_data_file(), "input_data_file"));
  ASSIGN_OR_RETURN(const std::string row, watch.Read(file, room / rows));
  std::string data;
  for (uint64_t i = 0; i < rows; ++i) data += row;
  return data;
}

absl::Status RunSample(Model& model, const inference::ModelWarmup& sample,
                       const std::filesystem::path& folder, std::span<const std::string> devices,
                       Watch& watch) {
  if (sample.count() > kMaxWarmupCount) {
    return Invalid("count is ", sample.count(), "; the limit is ", kMaxWarmupCount);
  }
  const bool batched = model.config().max_batch_size() > 0;
  const uint64_t rows = batched ? std::max(sample.batch_size(), 1U) : 1;
  if (rows > kMaxBatchSize)
    return Invalid("batch_size is ", rows, "; the limit is ", kMaxBatchSize);
  Request request;
  std::deque<std::string> contents;
  uint64_t room = kMaxWarmupBytes;
  for (const auto& [name, given] : sample.inputs()) {
    control::Input input = {name, FromConfig(given.data_type()),
                            Shape(batched ? 1 : 0, static_cast<int64_t>(rows))};
    input.shape.insert(input.shape.end(), given.dims().begin(), given.dims().end());
    absl::StatusOr<std::string> data = MakeData(given, input, rows, folder, room, watch);
    if (!data.ok()) return WithContext(data.status(), "input " + Quote(name));
    input.data = contents.emplace_back(*std::move(data));
    room -= input.data.size();
    request.inputs.push_back(std::move(input));
  }
  // The queue policy's timeout is not for a first call, which may spend seconds on tuning.
  request.timeout_microseconds = Request::kNoTimeout;
  // It is part of a load, which a drain lets finish.
  request.admitted = true;
  for (size_t round = 0; round < devices.size() * std::max(sample.count(), 1U); ++round) {
    request.device = devices[round % devices.size()];
    const auto outcome = std::make_shared<std::promise<absl::Status>>();
    std::future<absl::Status> status = outcome->get_future();
    const Cancel cancel = model.Infer(
        request, [outcome](const auto& outputs) { outcome->set_value(outputs.status()); });
    if (status.wait_for(kMaxWarmupTime) == std::future_status::timeout) {
      if (cancel) cancel();
      // The request's data must outlast it.
      status.wait();
      return absl::DeadlineExceededError(
          absl::StrCat("a call took over ", kMaxWarmupTime.count(), " s"));
    }
    RETURN_IF_ERROR(status.get());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WarmUp(Model& model, const std::filesystem::path& folder,
                    std::span<const std::string> devices, Watch& watch) {
  for (const inference::ModelWarmup& sample : model.config().model_warmup()) {
    RETURN_IF_ERROR(WithContext(RunSample(model, sample, folder, devices, watch),
                                "model_warmup " + Quote(sample.name())));
  }
  model.profile().statistics.Reset();
  return absl::OkStatus();
}

}  // namespace shunter::serving
