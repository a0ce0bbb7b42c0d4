#include "server/worker/tracer.h"

#include <algorithm>

namespace shunter::worker {

bool Tracer::TakeRoom() {
  truncated_ = room_ == 0;
  if (!truncated_) --room_;
  return !truncated_;
}

void Tracer::Issued(uint64_t id, hal::Ticket ticket, std::string label, Time now) {
  if (!TakeRoom()) return;
  auto& [owner, slice] = issued_[{ticket.lane, ticket.sequence}];
  owner = id;
  slice.set_lane(ticket.lane);
  slice.set_label(std::move(label));
  slice.set_started(Nanoseconds(now));
}

void Tracer::Ended(const hal::Completion& completion, Time now) {
  auto issued = issued_.extract({completion.ticket.lane, completion.ticket.sequence});
  if (!issued) return;
  auto& [owner, slice] = issued.mapped();
  if (completion.times) slice.set_started(Nanoseconds(completion.times->first));
  slice.set_ended(Nanoseconds(completion.times ? completion.times->second : now));
  slices_[owner].push_back(std::move(slice));
}

void Tracer::Waited(uint64_t id, const std::string& what, Time from, Time to) {
  if (!TakeRoom()) return;
  Slice& slice = slices_[id].emplace_back();
  slice.set_label(what);
  slice.set_started(Nanoseconds(std::max(from, since_)));
  slice.set_ended(Nanoseconds(to));
}

internal::Activity::Submission* Tracer::Add(uint64_t id, uint64_t number) {
  auto slices = slices_.extract(id);
  // The slices of one long call may have taken all the room.
  if (!TakeRoom() && !slices) return nullptr;
  internal::Activity::Submission& added = submissions_[number];
  added.set_id(id);
  if (slices) {
    for (Slice& slice : slices.mapped()) *added.add_slices() = std::move(slice);
  }
  return &added;
}

internal::Activity Tracer::Take() && {
  internal::Activity activity;
  activity.set_truncated(truncated_);
  for (auto& [number, each] : submissions_) *activity.add_submissions() = std::move(each);
  return activity;
}

}  // namespace shunter::worker
