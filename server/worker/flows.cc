#include "server/worker/flows.h"

#include <algorithm>

#include "base/log/log.h"
#include "base/status.h"

namespace shunter::worker {
namespace {

// The programs outlive the executable.
struct RecordedFlow {
  std::vector<std::shared_ptr<Program>> programs;
  std::unique_ptr<hal::Executable> executable;
};

void CountVisit(uint32_t& visits) { visits += visits < UINT32_MAX ? 1 : 0; }

}  // namespace

std::shared_ptr<Flows::Reach> Flows::Visit(uint64_t module, const module::Script::Stage& stage,
                                           Shape values) {
  const auto [place, added] = places_.try_emplace(Key(module, &stage, std::move(values)));
  if (added) {
    place->second = recent_.emplace(recent_.begin(), place->first, std::make_shared<Reach>());
  } else {
    recent_.splice(recent_.begin(), recent_, place->second);
  }
  if (recent_.size() > kMaxReaches) {
    places_.erase(recent_.back().first);
    recent_.pop_back();
  }
  CountVisit(recent_.front().second->visits);
  return recent_.front().second;
}

std::shared_ptr<Flows::Flow> Flows::Visit(Reach& reach, std::vector<uint64_t> addresses) {
  auto& flows = reach.flows;
  const auto known =
      std::ranges::find_if(flows, [&](const auto& flow) { return flow->addresses == addresses; });
  if (known != flows.end()) {
    flows.splice(flows.begin(), flows, known);
  } else {
    if (flows.size() == kMaxFlows) flows.pop_back();
    flows.push_front(std::make_shared<Flow>(Flow{std::move(addresses)}));
  }
  CountVisit(flows.front()->visits);
  return flows.front();
}

void Flows::Record(const Reach& reach, const std::shared_ptr<Flow>& flow, hal::Flow description,
                   std::vector<std::shared_ptr<const void>> used) {
  using Made = absl::StatusOr<std::shared_ptr<RecordedFlow>>;
  background_.Run(
      Background::Kind::kBuckets,
      [&device = device_, &background = background_, programs = reach.programs,
       description = std::move(description), wanted = std::weak_ptr(flow)]() -> Made {
        if (wanted.expired()) return absl::CancelledError();
        ASSIGN_OR_RETURN(auto executable, device.PrepareFlow(description));
        return background.Share(
            std::make_unique<RecordedFlow>(RecordedFlow{programs, std::move(executable)}));
      },
      [weak = std::weak_ptr(flow), used = std::move(used)](const Made& made) {
        const std::shared_ptr<Flow> waiting = weak.lock();
        if (!waiting) return;
        if (made.ok()) {
          waiting->executable = {*made, (*made)->executable.get()};
        } else {
          log::Debug("a program's tests stay on the host: " + std::string(made.status().message()));
        }
      });
}

void Flows::Unload(uint64_t module) {
  recent_.remove_if([&](const auto& each) {
    return std::get<0>(each.first) == module && places_.erase(each.first) > 0;
  });
}

void Flows::Clear() {
  places_.clear();
  recent_.clear();
}

}  // namespace shunter::worker
