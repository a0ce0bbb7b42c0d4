// Random dependency graphs over two devices, with every event in random order, against a model.
//
// Node n waits only on what nodes before it signal, so a graph has no cycle, and one pass in that
// order says how each node may end. Nodes are submitted in another order, so waits often come
// first.
#include <deque>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "tests/unit/scheduler/rig.h"

namespace shunter::scheduler {
namespace {

constexpr size_t kNodes = 40;
constexpr size_t kQueues = 6;
// Node n signals timeline n to 1. On queues where nothing is cancelled or expires, it also signals
// the queue's timeline to n + 1.
constexpr TimelineId kQueueTimelines = 1000;
bool IsSteady(QueueId queue) { return queue < 4; }
size_t DeviceOf(QueueId queue) { return queue % 2; }

hal::Capabilities WithUrgentLanes(hal::Capabilities device, uint32_t count) {
  device.compute_lanes += count;
  device.urgent_lanes = count;
  return device;
}

struct Node {
  Submission submission;
  // For each wait, the nodes that must succeed for it to be reached.
  std::vector<std::vector<size_t>> needs;
  absl::Status invalid;
  absl::Status fault;

  bool submitted = false;
  bool cancelled_in_time = false;
  bool ran = false;
  std::optional<absl::Status> result;
  Time finished_at;
};

class Simulation {
 public:
  explicit Simulation(uint32_t seed)
      : random_(seed),
        rigs_{Rig(WithUrgentLanes(seed % 3 == 0 ? fake::kPlain : fake::kChaining, seed % 2)),
              Rig(WithUrgentLanes(seed % 3 == 1 ? fake::kChaining : fake::kPlain, seed % 2))} {
    for (size_t id = 0; id < kNodes; ++id) AddNode(id);
  }

  void Run() {
    const auto finished = [](const Node& node) { return node.result.has_value(); };
    for (int step = 0; !std::ranges::all_of(nodes_, finished); ++step) {
      ASSERT_LT(step, 20'000) << "the graph is stuck";
      Act();
      if (Below(2) == 0) Observe(Below(2));
    }
    for (const Node& node : nodes_) Check(node);
    for (const Rig& rig : rigs_) {
      EXPECT_EQ(rig.scheduler.unfinished(), 0);
      EXPECT_FALSE(rig.scheduler.device_busy());
      EXPECT_EQ(rig.scheduler.next_deadline(), kNever);
    }
  }

  const std::vector<Node>& nodes() const { return nodes_; }

 private:
  size_t Below(size_t limit) { return random_() % limit; }
  Rig& RigOf(size_t id) { return rigs_[DeviceOf(nodes_[id].submission.queue)]; }

  void AddNode(size_t id) {
    Node& node = nodes_.emplace_back();
    Submission& submission = node.submission;
    const QueueId queue = Below(kQueues);
    submission = {.id = id,
                  .queue = queue,
                  .priority = static_cast<int32_t>(queue % 3),
                  .kind = static_cast<WorkKind>(Below(3)),
                  .signals = {{id, 1}},
                  .tenant = static_cast<uint32_t>(queue / 3)};
    for (size_t count = id == 0 ? 0 : Below(3); count > 0; --count) AddWait(node, Below(id));
    if (IsSteady(queue)) {
      submission.signals.push_back({kQueueTimelines + queue, id + 1});
    } else if (Below(6) == 0) {
      submission.deadline = Time() + Duration(Below(200));
    }
    if (Below(40) == 0) node.invalid = absl::InvalidArgumentError(absl::StrCat("invalid ", id));
    if (Below(25) == 0 && submission.kind != WorkKind::kNone &&
        !RigOf(id).device.info().capabilities.chains_work) {
      node.fault = absl::InternalError(absl::StrCat("fault ", id));
    }
    unsubmitted_[queue].push_back(id);
  }

  void AddWait(Node& node, size_t producer) {
    const QueueId queue = nodes_[producer].submission.queue;
    std::vector<size_t>& needs = node.needs.emplace_back();
    if (!IsSteady(queue) || Below(2) == 0) {
      node.submission.waits.push_back({producer, 1});
      needs.push_back(producer);
      return;
    }
    node.submission.waits.push_back({kQueueTimelines + queue, producer + 1});
    for (size_t id = 0; id <= producer; ++id) {
      if (nodes_[id].submission.queue == queue) needs.push_back(id);
    }
  }

  void Act() {
    switch (Below(8)) {
      case 0:
      case 1:
        return Submit(unsubmitted_[Below(kQueues)]);
      case 2:
      case 3:
        return Prepare();
      case 4:
        return EndWork(rigs_[Below(2)]);
      case 5:
        return PassNews(Below(2));
      case 6:
        for (Rig& rig : rigs_) rig.now += Duration(1);
        return;
      default:
        if (Below(3) == 0) Cancel(Below(kNodes));
    }
  }

  void Submit(std::deque<size_t>& queue) {
    if (queue.empty()) return;
    const size_t id = queue.front();
    queue.pop_front();
    nodes_[id].submitted = true;
    RigOf(id).scheduler.Submit(nodes_[id].submission);
    unprepared_.push_back(id);
  }

  void Prepare() {
    if (unprepared_.empty()) return;
    std::swap(unprepared_[Below(unprepared_.size())], unprepared_.back());
    const size_t id = unprepared_.back();
    unprepared_.pop_back();
    RigOf(id).scheduler.Prepared(id, nodes_[id].invalid);
  }

  void Cancel(size_t id) {
    Node& node = nodes_[id];
    Rig& rig = RigOf(id);
    if (!node.submitted || IsSteady(node.submission.queue)) return;
    node.cancelled_in_time |= !rig.tickets.contains(id) && !rig.results.contains(id);
    rig.scheduler.Cancel(id, absl::CancelledError(absl::StrCat("cancelled ", id)));
  }

  // Whether the node can touch memory no more.
  bool IsOver(size_t id) {
    const Rig& rig = RigOf(id);
    return nodes_[id].ran || (!rig.tickets.contains(id) && nodes_[id].submitted);
  }

  void EndWork(Rig& rig) {
    const std::vector<hal::Ticket> runnable = rig.device.Runnable();
    if (runnable.empty()) return;
    const hal::Ticket ticket = runnable[Below(runnable.size())];
    const size_t id = rig.IdOf(ticket);
    Node& node = nodes_[id];
    for (size_t earlier = 0; earlier < id; ++earlier) {
      if (nodes_[earlier].submission.queue != node.submission.queue) continue;
      EXPECT_TRUE(IsOver(earlier)) << id << " overtook " << earlier;
    }
    for (size_t later = id + 1; later < kNodes; ++later) {
      if (nodes_[later].submission.queue != node.submission.queue) continue;
      EXPECT_FALSE(nodes_[later].ran) << later << " overtook " << id;
    }
    for (const std::vector<size_t>& needs : node.needs) {
      const size_t producer = needs.back();
      EXPECT_TRUE(nodes_[producer].ran || RigOf(producer).results.contains(producer))
          << id << " ran before " << producer;
    }
    node.ran = true;
    rig.device.End(ticket, node.fault);
  }

  // Steps a scheduler, and queues what has finished as news for the other, as the front does.
  void Observe(size_t device) {
    Rig& rig = rigs_[device];
    rig.issued.clear();
    rig.Step();
    for (const size_t id : rig.issued) EXPECT_LT(rig.now, nodes_[id].submission.deadline) << id;
    for (const size_t id : std::exchange(rig.finished, {})) {
      nodes_[id].result = rig.results[id];
      nodes_[id].finished_at = rig.now;
      news_[1 - device].push_back(id);
    }
  }

  void PassNews(size_t device) {
    if (news_[device].empty()) return;
    const Node& node = nodes_[news_[device].front()];
    news_[device].pop_front();
    for (const Point& signal : node.submission.signals) {
      Scheduler& scheduler = rigs_[device].scheduler;
      node.result->ok() ? scheduler.Advance(signal.timeline, signal.value)
                        : scheduler.Fail(signal.timeline, *node.result);
    }
  }

  // The model.
  void Check(const Node& node) {
    const size_t id = node.submission.id;
    SCOPED_TRACE(absl::StrCat("node ", id, " ended with ", node.result->ToString()));
    std::vector<absl::Status> stoppers;
    for (const std::vector<size_t>& needs : node.needs) {
      const auto first =
          std::ranges::find_if(needs, [&](auto n) { return !nodes_[n].result->ok(); });
      if (first != needs.end()) stoppers.push_back(*nodes_[*first].result);
    }
    if (!node.invalid.ok()) stoppers.push_back(node.invalid);
    if (node.cancelled_in_time)
      stoppers.push_back(absl::CancelledError(absl::StrCat("cancelled ", id)));
    if (absl::IsDeadlineExceeded(*node.result) && node.finished_at >= node.submission.deadline) {
      stoppers.push_back(*node.result);
    }
    if (stoppers.empty()) {
      EXPECT_EQ(*node.result, node.fault);
      EXPECT_TRUE(node.ran || node.submission.kind == WorkKind::kNone);
    } else {
      EXPECT_EQ(std::ranges::count(stoppers, *node.result) > 0, true);
      EXPECT_FALSE(node.ran);
    }
  }

  std::mt19937 random_;
  std::array<Rig, 2> rigs_;
  std::vector<Node> nodes_;
  std::array<std::deque<size_t>, kQueues> unsubmitted_;
  std::vector<size_t> unprepared_;
  std::array<std::deque<size_t>, 2> news_;
};

TEST(RandomGraphs, EndAsTheModelSays) {
  std::set<absl::StatusCode> endings;
  for (uint32_t seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Simulation simulation(seed);
    ASSERT_NO_FATAL_FAILURE(simulation.Run());
    for (const Node& node : simulation.nodes()) endings.insert(node.result->code());
  }
  EXPECT_EQ(endings.size(), 5) << "success and the four kinds of failure must all occur";
}

}  // namespace
}  // namespace shunter::scheduler
