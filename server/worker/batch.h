#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "server/worker/buckets.h"

namespace shunter::worker {

// Calls that are on a lane as one: any number of an ONNX model's, or several of a compiled entry
// point's. It stays where it is until the device has done with it.
class Batch {
 public:
  struct Member {
    uint64_t id = 0;
    // Outlives the batch's time on the device.
    const Work* work = nullptr;
  };

  // `bucket` has a free slot, and is null for an ONNX model.
  Batch(std::vector<Member> members, std::shared_ptr<Bucket> bucket);
  Batch(const Batch&) = delete;
  ~Batch();

  std::span<const hal::Operation> operations() const { return operations_; }

  // Takes the status of the operations last issued. If they were the whole batch's and have failed,
  // it has each member run alone, to find whose fault that was. Returns false while there are more
  // operations to issue.
  bool Conclude(const absl::Status& status, bool may_retry);

  const std::vector<Member>& members() const { return members_; }
  // One for each member, once concluded.
  std::span<hal::ModelOutcome> outcomes() { return outcomes_; }

 private:
  void Gather();

  const std::vector<Member> members_;
  const std::shared_ptr<Bucket> bucket_;
  size_t slot_ = 0;
  std::vector<const hal::ModelCall*> model_calls_;
  std::vector<hal::ModelOutcome> outcomes_;
  std::vector<hal::Operation> operations_;
  // How many members have been issued alone.
  size_t retried_ = 0;
};

}  // namespace shunter::worker
