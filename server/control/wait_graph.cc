#include "server/control/wait_graph.h"

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "server/control/limits.h"

namespace shunter::control {

WaitGraph::WaitGraph(std::span<const DeviceActivity> snapshot) {
  for (const DeviceActivity& device : snapshot) {
    absl::flat_hash_map<uint64_t, size_t> last;
    for (const internal::Activity::Submission& submission : device.activity.submissions()) {
      const size_t index = nodes_.size();
      Node& node = nodes_.emplace_back(Node{&device, &submission});
      if (submission.queue() != 0) {
        node.previous =
            std::exchange(last.try_emplace(submission.queue(), kNone).first->second, index);
      }
      if (node.previous != kNone) {
        nodes_[node.previous].next = index;
        node.head = nodes_[node.previous].head;
      }
      for (const v1::TimelinePoint& signal : submission.signals()) {
        timelines_[signal.timeline()].signals.emplace_back(signal.value(), index);
      }
      if (started(index)) continue;
      if (node.head == kNone) node.head = index;
      for (const v1::TimelinePoint& wait : submission.waits()) {
        timelines_[wait.timeline()].waits.emplace_back(wait.value(), index);
      }
    }
  }
  for (auto& [timeline, uses] : timelines_) {
    std::ranges::sort(uses.signals);
    std::ranges::sort(uses.waits);
  }
  alone_ = Simulate(/*helped=*/false);
  helped_ = Simulate(/*helped=*/true);
  for (size_t index = 0; index < nodes_.size(); ++index) {
    Node& node = nodes_[index];
    if (!stuck(index)) continue;
    const bool behind = node.previous != kNone && stuck(node.previous);
    node.first_stuck = behind ? nodes_[node.previous].first_stuck : index;
  }
  for (auto& [timeline, uses] : timelines_) {
    for (const auto& [value, node] : uses.signals) uses.hoped = stuck(node) ? uses.hoped : value;
  }
}

std::vector<size_t> WaitGraph::Simulate(bool helped) const {
  std::vector<size_t> needs(nodes_.size());
  // By timeline: the waits that only a submission can meet, with the lowest last.
  absl::flat_hash_map<uint64_t, std::vector<Use>> unmet;
  for (const auto& [timeline, uses] : timelines_) {
    for (auto wait = uses.waits.rbegin(); wait != uses.waits.rend(); ++wait) {
      if (helped && FindExactSignaller(timeline, wait->first) == kNone) continue;
      unmet[timeline].push_back(*wait);
      ++needs[wait->second];
    }
  }
  std::vector<size_t> order;
  for (size_t index = 0; index < nodes_.size(); ++index) {
    if (!started(index) && nodes_[index].previous != kNone) ++needs[index];
    if (needs[index] == 0) order.push_back(index);
  }
  const auto release = [&](size_t node) {
    if (--needs[node] == 0) order.push_back(node);
  };
  std::vector<size_t> places(nodes_.size(), kNone);
  for (size_t place = 0; place < order.size(); ++place) {
    places[order[place]] = place;
    const Node& node = nodes_[order[place]];
    if (node.next != kNone && !started(node.next)) release(node.next);
    for (const v1::TimelinePoint& signal : node.submission->signals()) {
      std::vector<Use>& waits = unmet[signal.timeline()];
      for (; !waits.empty() && waits.back().first <= signal.value(); waits.pop_back()) {
        release(waits.back().second);
      }
    }
  }
  return places;
}

size_t WaitGraph::FindExactSignaller(uint64_t timeline, uint64_t value) const {
  const std::vector<Use>& signals = timelines_.at(timeline).signals;
  const auto found = std::ranges::lower_bound(signals, Use(value, 0));
  return found != signals.end() && found->first == value ? found->second : kNone;
}

size_t WaitGraph::FindLikeliestSignaller(const v1::TimelinePoint& point) const {
  const auto uses = timelines_.find(point.timeline());
  if (uses == timelines_.end()) return kNone;
  const std::vector<Use>& signals = uses->second.signals;
  const auto best = std::ranges::min_element(
      std::ranges::lower_bound(signals, Use(point.value(), 0)), signals.end(), {},
      [&](const Use& signal) { return std::tuple(alone_[signal.second], stuck(signal.second)); });
  return best == signals.end() ? kNone : best->second;
}

WaitGraph::Edge WaitGraph::FindBlocker(size_t node) const {
  const Node& at = nodes_[node];
  if (started(node)) return {};
  if (stuck(node)) {
    for (const v1::TimelinePoint& wait : at.submission->waits()) {
      const size_t signaller = FindExactSignaller(wait.timeline(), wait.value());
      if (signaller != kNone && stuck(signaller) &&
          timelines_.at(wait.timeline()).hoped < wait.value()) {
        return {signaller, &wait};
      }
    }
    return {at.first_stuck};
  }
  if (at.head != node) return {at.head};
  if (at.submission->waits().empty()) return {at.previous};
  // A wait that will not end by itself says more than one that will.
  for (const v1::TimelinePoint& wait : at.submission->waits()) {
    const size_t signaller = FindLikeliestSignaller(wait);
    if (signaller == kNone || alone_[signaller] == kNone) return {signaller, &wait};
  }
  const v1::TimelinePoint& first = at.submission->waits(0);
  return {FindLikeliestSignaller(first), &first};
}

Chain WaitGraph::Walk(Edge edge, size_t limit) const {
  Chain chain;
  absl::flat_hash_set<size_t> seen;
  for (; edge.to != kNone; edge = FindBlocker(edge.to)) {
    if (chain.steps.size() == limit) {
      chain.end = Chain::End::kCut;
      return chain;
    }
    chain.steps.push_back({nodes_[edge.to].device, nodes_[edge.to].submission, edge.point});
    if (!seen.insert(edge.to).second) {
      chain.end = stuck(edge.to) ? Chain::End::kCycle : Chain::End::kLoop;
      return chain;
    }
  }
  chain.unsignalled = edge.point;
  if (edge.point != nullptr) chain.end = Chain::End::kUnsignalled;
  return chain;
}

Chain WaitGraph::Follow(const v1::TimelinePoint& point) const {
  return Walk({FindLikeliestSignaller(point), &point}, kMaxChainSteps);
}

Chain WaitGraph::Follow(const Chain::Step& waiter) const {
  const size_t node =
      std::ranges::find(nodes_, waiter.submission, &Node::submission) - nodes_.begin();
  return Walk({node}, kMaxChainSteps);
}

std::vector<Chain::Step> WaitGraph::ListWaiters() const {
  std::vector<Chain::Step> waiters;
  for (size_t index = 0; index < nodes_.size(); ++index) {
    const Node& node = nodes_[index];
    if (node.head == index && !node.submission->waits().empty()) {
      waiters.push_back({node.device, node.submission});
    }
  }
  return waiters;
}

std::vector<Chain> WaitGraph::FindCycles() const {
  std::vector<Chain> cycles;
  // Where the walk that first came to each node began.
  std::vector<size_t> origins(nodes_.size(), kNone);
  for (size_t origin = 0; origin < nodes_.size(); ++origin) {
    if (!stuck(origin) || origins[origin] != kNone) continue;
    size_t node = origin;
    for (; origins[node] == kNone; node = FindBlocker(node).to) origins[node] = origin;
    if (origins[node] == origin) cycles.push_back(Walk({node}, kNone));
  }
  return cycles;
}

}  // namespace shunter::control
