#include "server/worker/buckets.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "base/status.h"
#include "server/module/container.h"

namespace shunter::worker {
namespace {

constexpr uint32_t kRequestsBeforeRetry = 1000;

void Warn(const std::string& label, uint32_t rows, const absl::Status& status) {
  if (absl::IsCancelled(status)) return;
  log::Warning(absl::StrCat(label, " has no batches of ", rows, " rows: ", status.message()));
}

uint64_t BytesOf(const Bucket& bucket) { return bucket.slot_bytes * bucket.slots_taken.size(); }

bool IsReady(const Bucket& bucket) { return bucket.program && bucket.memory; }

}  // namespace

Buckets::Key Buckets::KeyOf(const Work& work, uint32_t rows) {
  return {work.loaded->serial, work.membership->key, rows};
}

void Buckets::Anticipate(const Work& work) {
  if (work.call.layout.dimensions.size() != 1 || !work.loaded->cached ||
      !anticipated_.emplace(work.loaded->serial, work.entry_point).second) {
    return;
  }
  for (const uint32_t rows : work.loaded->batching.sizes) Make(work, rows);
}

uint32_t Buckets::Admit(const Work& leader, uint32_t rows) {
  const std::vector<uint32_t>& sizes = leader.loaded->batching.sizes;
  const auto wanted = std::ranges::lower_bound(sizes, rows);
  Make(leader, *wanted);
  if (Find(leader, rows)) return rows;
  for (auto size = std::make_reverse_iterator(wanted); size != sizes.rend(); ++size) {
    if (Find(leader, *size)) return *size;
  }
  return 0;
}

std::shared_ptr<Bucket> Buckets::Find(const Work& leader, uint32_t rows) {
  const auto end = buckets_.upper_bound(KeyOf(leader, UINT32_MAX));
  for (auto next = buckets_.lower_bound(KeyOf(leader, rows)); next != end; ++next) {
    if (!IsReady(*next->second)) continue;
    next->second->last_use = ++uses_;
    return next->second;
  }
  return nullptr;
}

void Buckets::Unload(uint64_t module) {
  std::erase_if(buckets_, [&](const auto& one) { return std::get<0>(one.first) == module; });
  std::erase_if(anticipated_, [&](const auto& one) { return one.first == module; });
}

void Buckets::Make(const Work& work, uint32_t rows) {
  Key key = KeyOf(work, rows);
  if (const auto known = buckets_.find(key); known != buckets_.end()) {
    uint32_t& retry_in = known->second->retry_in;
    if (retry_in == 0) return;
    if (--retry_in > 0) return;
    buckets_.erase(known);
  }
  if (!work.loaded->cached) return;
  const auto bucket = std::make_shared<Bucket>(Bucket{.rows = rows, .last_use = ++uses_});
  if (const absl::Status status = Start(work, bucket); !status.ok()) {
    Warn(work.entry_point->label(), rows, status);
    bucket->slots_taken.clear();
  }
  MakeRoom(BytesOf(*bucket));
  buckets_.emplace(std::move(key), bucket);
}

absl::Status Buckets::Start(const Work& work, const std::shared_ptr<Bucket>& bucket) {
  const module::EntryPoint& entry_point = *work.entry_point;
  const module::CallLayout& single = work.call.layout;
  const uint32_t axis = *entry_point.FindRowDimension();
  const auto& dimension = entry_point.manifest().dimensions(static_cast<int>(axis));
  // Every call has at least the least, so no batch needs such a bucket.
  if (bucket->rows <= dimension.min()) return absl::CancelledError();
  if (bucket->rows > dimension.max()) return absl::OutOfRangeError("the module takes fewer");
  Shape dimensions = single.dimensions;
  dimensions[axis] = bucket->rows;
  ASSIGN_OR_RETURN(const module::CallLayout layout, entry_point.LayoutAt(dimensions));
  for (const auto tensors : {&module::CallLayout::inputs, &module::CallLayout::outputs}) {
    for (size_t i = 0; i < (layout.*tensors).size(); ++i) {
      const module::TensorLayout& tensor = (layout.*tensors)[i];
      Shape expected = (single.*tensors)[i].shape;
      expected.front() = bucket->rows;
      if (tensor.shape != expected) {
        return absl::InvalidArgumentError(Quote(tensor.name) + " grows along a second axis");
      }
      bucket->tensors.push_back({nullptr, bucket->slot_bytes, tensor.size});
      bucket->slot_bytes += module::RoundUp(tensor.size, hal::kAlignment);
    }
  }
  bucket->slots_taken.resize(work.membership->policy->instances);
  if (bucket->slot_bytes > kMaxBytes / bucket->slots_taken.size()) {
    return absl::ResourceExhaustedError("their tensors pass the limit of " +
                                        FormatBytes(kMaxBytes));
  }

  // Weak, so that a bucket which has been dropped is not finished.
  const auto keep = [weak = std::weak_ptr(bucket), label = entry_point.label()](auto field) {
    return [=](const auto& made) {
      const std::shared_ptr<Bucket> waiting = weak.lock();
      if (!waiting || waiting->retry_in > 0) return;
      if (made.ok()) {
        (*waiting).*field = *made;
      } else {
        Warn(label, waiting->rows, made.status());
        *waiting = {
            .rows = waiting->rows, .retry_in = kRequestsBeforeRetry, .last_use = waiting->last_use};
      }
    };
  };
  programs_
      .FindProgram(work.loaded, entry_point, layout, bucket->interest, Background::Kind::kBuckets)
      ->Then(keep(&Bucket::program));
  background_.Run(
      Background::Kind::kMemory,
      [&device = device_, &background = background_,
       size = BytesOf(*bucket)]() -> absl::StatusOr<std::shared_ptr<hal::Memory>> {
        ASSIGN_OR_RETURN(auto memory, device.Allocate(size));
        return background.Share(std::move(memory));
      },
      keep(&Bucket::memory));
  return absl::OkStatus();
}

void Buckets::MakeRoom(uint64_t bytes) {
  for (const auto& [key, bucket] : buckets_) bytes += BytesOf(*bucket);
  while (buckets_.size() >= kMaxBuckets || bytes > kMaxBytes) {
    const auto oldest = std::ranges::min_element(
        buckets_, {}, [](const auto& one) { return one.second->last_use; });
    bytes -= BytesOf(*oldest->second);
    buckets_.erase(oldest);
  }
}

}  // namespace shunter::worker
