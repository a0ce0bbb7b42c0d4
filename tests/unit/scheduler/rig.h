#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "server/scheduler/scheduler.h"
#include "tests/support/fake/device.h"
#include "tests/support/status_matchers.h"

namespace shunter::scheduler {

// A scheduler on a fake device, with a clock that moves only when a test moves it.
struct Rig : Scheduler::Owner {
  explicit Rig(const hal::Capabilities& capabilities, const Scheduler::Settings& settings = {})
      : device(capabilities), scheduler(capabilities, *this, settings) {}

  hal::Ticket Issue(SubmissionId id, uint32_t lane, std::span<const hal::Ticket> waits) override {
    EXPECT_FALSE(tickets.contains(id) || results.contains(id)) << id;
    issued.push_back(id);
    if (yielding) yields[id] = *yielding;
    return tickets[id] = device.Issue(lane, waits, {});
  }

  void Yield(std::optional<Duration> expected) override { yielding = expected; }

  uint32_t Admit(SubmissionId /*leader*/, uint32_t rows) override {
    return std::min(rows, admitted_rows);
  }

  hal::Ticket IssueBatch(const Batcher::Batch& batch, uint32_t lane) override {
    batches.push_back(batch.members);
    const hal::Ticket ticket = Issue(batch.members.front(), lane, {});
    for (const SubmissionId id : batch.members) tickets[id] = ticket;
    return ticket;
  }

  void Finish(SubmissionId id, const absl::Status& status) override {
    EXPECT_TRUE(results.emplace(id, status).second) << id << " finished twice";
    finished.push_back(id);
  }

  void Step() {
    std::vector<hal::Completion> completions;
    device.Poll(completions);
    for (const hal::Completion& completion : completions) scheduler.Complete(completion, now);
    scheduler.Run(now);
  }

  SubmissionId IdOf(hal::Ticket ticket) const {
    return std::ranges::find_if(tickets, [&](const auto& one) { return one.second == ticket; })
        ->first;
  }

  fake::Device device;
  Scheduler scheduler;
  Time now;
  uint32_t admitted_rows = UINT32_MAX;
  std::vector<std::vector<SubmissionId>> batches;
  std::map<SubmissionId, hal::Ticket> tickets;
  std::map<SubmissionId, absl::Status> results;
  std::optional<Duration> yielding;
  // Of the work that was to yield, how long it was expected to take.
  std::map<SubmissionId, Duration> yields;
  std::vector<SubmissionId> issued;
  std::vector<SubmissionId> finished;
};

}  // namespace shunter::scheduler
