#include "server/serving/statistics.h"

#include <algorithm>

namespace shunter::serving {
namespace {

void Add(inference::StatisticDuration& total, Duration duration) {
  total.set_count(total.count() + 1);
  total.set_ns(total.ns() + std::chrono::nanoseconds(duration).count());
}

inference::InferBatchStatistics& FindBatch(inference::ModelStatistics& totals, uint64_t rows) {
  auto& all = *totals.mutable_batch_stats();
  const auto place = std::partition_point(
      all.begin(), all.end(), [&](const auto& batch) { return batch.batch_size() < rows; });
  if (place != all.end() && place->batch_size() == rows) return *place;
  const int index = static_cast<int>(place - all.begin());
  all.Add()->set_batch_size(rows);
  std::rotate(all.pointer_begin() + index, all.pointer_end() - 1, all.pointer_end());
  return all[index];
}

// The device's time covers its transfers, which Triton counts apart.
void AddComputing(auto& times, Duration computing) {
  Add(*times.mutable_compute_input(), {});
  Add(*times.mutable_compute_infer(), computing);
  Add(*times.mutable_compute_output(), {});
}

}  // namespace

void Statistics::CountSuccess(uint64_t rows, Duration taken, const Execution& execution) {
  cheap_ = execution.computing < std::chrono::microseconds(200) &&
           execution.queued < std::chrono::milliseconds(5);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::lock_guard lock(mutex_);
  totals_.set_last_inference(std::chrono::duration_cast<std::chrono::milliseconds>(now).count());
  totals_.set_inference_count(totals_.inference_count() + rows);
  inference::InferStatistics& times = *totals_.mutable_inference_stats();
  Add(*times.mutable_success(), taken);
  Add(*times.mutable_queue(), execution.queued);
  AddComputing(times, execution.computing);
  if (!execution.first) return;
  totals_.set_execution_count(totals_.execution_count() + 1);
  AddComputing(FindBatch(totals_, std::max(rows, execution.rows)), execution.computing);
}

void Statistics::CountFailure(Duration taken) {
  const std::lock_guard lock(mutex_);
  Add(*totals_.mutable_inference_stats()->mutable_fail(), taken);
}

void Statistics::Reset() {
  const std::lock_guard lock(mutex_);
  totals_.Clear();
}

inference::ModelStatistics Statistics::Read() const {
  std::unique_lock lock(mutex_);
  inference::ModelStatistics totals = totals_;
  lock.unlock();
  // Clients expect every part to be there.
  inference::InferStatistics& times = *totals.mutable_inference_stats();
  const auto* parts = inference::InferStatistics::descriptor();
  for (int i = 0; i < parts->field_count(); ++i) {
    inference::InferStatistics::GetReflection()->MutableMessage(&times, parts->field(i));
  }
  return totals;
}

}  // namespace shunter::serving
