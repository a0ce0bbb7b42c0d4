#include "server/control/blame.h"

#include <algorithm>

namespace shunter::control {
namespace {

bool RunsCode(const Flight& flight) {
  return flight.module != 0 && flight.state != Flight::State::kPaused;
}

bool HeadsPiece(const Flight& flight) {
  return flight.state == Flight::State::kOnDevice || flight.state == Flight::State::kIssuing;
}

}  // namespace

WatchdogFinding FindOverdue(std::span<const Flight> flights, Duration limit, Time now,
                            bool issue_runs_work) {
  const auto oldest = std::ranges::min_element(flights, {}, &Flight::since);
  if (oldest == flights.end() || oldest->since > now - limit) {
    return {.next = std::min(oldest == flights.end() ? now : oldest->since, now) + limit};
  }
  // A stuck scheduler's thread does not see earlier work end.
  const auto stuck = std::ranges::find_if(flights, [&](const Flight& flight) {
    return issue_runs_work && flight.state == Flight::State::kIssuing &&
           flight.since <= now - limit / 2;
  });
  return {.overdue = stuck != flights.end() ? *stuck : *oldest};
}

Verdict Blame::Judge(const Fault& fault, Time now) {
  std::erase_if(records_, [&](const auto& record) { return record.second.until + kMemory < now; });
  Verdict verdict;
  std::vector<Flight> running;
  std::ranges::copy_if(fault.flights, std::back_inserter(running), RunsCode);
  for (const Flight& flight : running) verdict.suspects.insert(flight.module);
  // A load hangs no device. And modules come back after every fault, which must not hide the next.
  for (const uint64_t module : fault.loading) {
    if (!fault.overdue && (running.empty() || !fault.proven.contains(module))) {
      verdict.suspects.insert(module);
    }
  }

  const bool alone = fault.whole && verdict.suspects.size() == 1 &&
                     std::ranges::count_if(running, HeadsPiece) <= 1 &&
                     (!fault.overdue || verdict.suspects.contains(fault.overdue->module));
  if (alone && running.size() == 1) verdict.culprit = running.front();
  // Running it again would only hold everybody up for as long again.
  if (fault.overdue && std::ranges::none_of(running, [&](const Flight& flight) {
        return flight.state == Flight::State::kInBatch && flight.module == fault.overdue->module;
      })) {
    verdict.culprit = fault.overdue;
  }

  if (unsolved_ + kMemory < now) probation_ = {};
  if (!alone && !verdict.suspects.empty()) {
    probation_ = std::clamp(probation_ * 2, kFirstProbation, kLongestProbation);
    unsolved_ = now;
  }
  verdict.probation = std::max(probation_, kFirstProbation);
  if (!alone) return verdict;

  verdict.struck = true;
  Record& record = records_[*verdict.suspects.begin()];
  if (++record.strikes >= kStrikes) {
    record.quarantine = std::clamp(record.quarantine * 2, kFirstQuarantine, kLongestQuarantine);
  }
  verdict.quarantine = record.quarantine;
  record.until = now + record.quarantine;
  return verdict;
}

std::chrono::seconds Blame::QuarantineLeft(uint64_t module, Time now) const {
  const auto found = records_.find(module);
  if (found == records_.end() || found->second.until <= now) return {};
  return std::chrono::ceil<std::chrono::seconds>(found->second.until - now);
}

}  // namespace shunter::control
