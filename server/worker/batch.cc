#include "server/worker/batch.h"

#include <algorithm>

namespace shunter::worker {

Batch::Batch(std::vector<Member> members, std::shared_ptr<Bucket> bucket)
    : members_(std::move(members)), bucket_(std::move(bucket)), outcomes_(members_.size()) {
  if (bucket_) {
    std::vector<bool>& taken = bucket_->slots_taken;
    slot_ = std::find(taken.begin(), taken.end(), false) - taken.begin();
    taken.at(slot_) = true;
    Gather();
    return;
  }
  for (const Member& member : members_) model_calls_.push_back(&member.work->call.model_call);
  const Work& leader = *members_.front().work;
  operations_.emplace_back(
      hal::Infer{leader.loaded->models.at(leader.entry_point).get(), model_calls_, outcomes_});
}

Batch::~Batch() {
  if (bucket_) bucket_->slots_taken[slot_] = false;
}

void Batch::Gather() {
  const size_t inputs = members_.front().work->call.layout.inputs.size();
  hal::Run run = {bucket_->program->executable.get()};
  std::vector<hal::Operation> afterwards;
  for (size_t i = 0; i < bucket_->tensors.size(); ++i) {
    hal::Span rest = bucket_->tensors[i];
    rest.memory = bucket_->memory.get();
    rest.offset += slot_ * bucket_->slot_bytes;
    run.bindings.push_back(rest);
    for (const Member& member : members_) {
      const hal::Span& theirs = member.work->call.spans[i];
      const hal::Span ours = {rest.memory, rest.offset, theirs.size};
      if (i < inputs) {
        operations_.emplace_back(hal::Transfer{theirs, ours});
      } else {
        afterwards.emplace_back(hal::Transfer{ours, theirs});
      }
      rest.offset += theirs.size;
      rest.size -= theirs.size;
    }
    // Neither the padding nor a part of an output that a kernel skips may hold an earlier call's
    // data.
    operations_.emplace_back(hal::Clear{i < inputs ? rest : run.bindings.back(), 0});
  }
  operations_.emplace_back(std::move(run));
  std::ranges::move(afterwards, std::back_inserter(operations_));
}

bool Batch::Conclude(const absl::Status& status, bool may_retry) {
  if (retried_ > 0) {
    outcomes_[retried_ - 1].status = status;
  } else if (status.ok() || !may_retry || !bucket_) {
    for (hal::ModelOutcome& outcome : outcomes_) outcome.status.Update(status);
    return true;
  }
  if (retried_ == members_.size()) return true;
  operations_ = members_[retried_++].work->operations;
  return false;
}

}  // namespace shunter::worker
