#include "server/control/chrome_trace.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/ipc/status_message.h"
#include "server/control/trace_events.h"

namespace shunter::control {
namespace {

using Traced = internal::Activity::Submission;
using Track = TraceEvents::Track;

// In nanoseconds. Viewers round times, and drop a slice that overlaps another. So slices are kept
// this far apart, and an arrow's ends this far inside them.
constexpr int64_t kMargin = 2;
constexpr int64_t kShortestSlice = 4 * kMargin;
// Of a submission's waits, and of its signals.
constexpr int kMaxPointsShown = 8;

struct Drawn {
  Track track;
  int64_t start = 0;
  int64_t end = 0;
};

// A track that is filled from left to right.
struct Row {
  // Takes as much of the interval as is not yet taken.
  Drawn Take(int64_t start, int64_t end) {
    start = std::max(start, free);
    end = std::max(end, start + kShortestSlice);
    free = end + kMargin;
    return {track, start, end};
  }

  Track track;
  int64_t free = 0;
};

std::string NamePoint(const v1::TimelinePoint& point) {
  return absl::StrCat("timeline ", point.timeline(), " at ", point.value());
}

std::string ListPoints(const google::protobuf::RepeatedPtrField<v1::TimelinePoint>& points) {
  std::string list;
  for (int index = 0; index < std::min(points.size(), kMaxPointsShown); ++index) {
    absl::StrAppend(&list, index == 0 ? "" : ", ", NamePoint(points[index]));
  }
  if (points.size() <= kMaxPointsShown) return list;
  return absl::StrCat(list, " and ", points.size() - kMaxPointsShown, " more");
}

std::string NameLane(uint32_t lane, uint32_t copy_lane) {
  if (lane == copy_lane) return "copy lane";
  return lane < copy_lane ? absl::StrCat("compute lane ", lane)
                          : absl::StrCat("model lane ", lane - copy_lane - 1);
}

class TraceDrawing {
 public:
  TraceDrawing(Time start, Time end, size_t max_bytes)
      : start_(std::chrono::nanoseconds(start.time_since_epoch()).count()),
        length_(std::chrono::nanoseconds(end - start).count()),
        events_(max_bytes) {}

  void AddDevice(const DeviceActivity& device) {
    events_.NameProcess(++process_, device.device);
    if (!device.status.ok()) {
      events_.Notice(process_, absl::StrCat("no record: ", device.status.message()), length_);
    } else if (device.activity.truncated()) {
      events_.Notice(process_, "some work is left out, for lack of room", length_);
    }
    AddSlices(device.activity);
    AddQueues(device.activity);
  }

  std::string Finish() && {
    AddArrows();
    if (events_.full()) events_.Notice(1, "the trace is cut short, for lack of room", length_);
    return std::move(events_).Finish();
  }

 private:
  struct Run {
    const Traced* submission = nullptr;
    Drawn drawn;
  };
  // Tracks for things that may overlap, by when each is free.
  using Pool = std::multimap<int64_t, Row>;

  int64_t At(int64_t time) const { return std::clamp(time, start_, start_ + length_) - start_; }
  // For what is 0 until it has happened.
  int64_t Until(int64_t time) const { return time == 0 ? length_ : At(time); }

  // Viewers want a thread's number to be no process's.
  Row NewRow(const std::string& name) {
    const Track track = {process_, ++last_thread_};
    events_.NameTrack(track, name);
    return {track};
  }

  void DrawInPool(Pool& pool, const char* name, int64_t start, const auto& draw) {
    const bool reuse = !pool.empty() && pool.begin()->first <= start + kMargin;
    Row row =
        reuse ? pool.extract(pool.begin()).mapped() : NewRow(absl::StrCat(name, " ", pool.size()));
    draw(row);
    pool.emplace(row.free, row);
  }

  void AddSlices(const internal::Activity& activity) {
    // The members of a batch share a slice, which is drawn once.
    std::map<std::tuple<int64_t, int64_t, int64_t>, const std::string*> slices;
    int64_t hosts = 0;
    for (const Traced& submission : activity.submissions()) {
      for (const internal::Activity::Slice& slice : submission.slices()) {
        const int64_t lane = slice.has_lane() ? int64_t{slice.lane()} : --hosts;
        slices.try_emplace({At(slice.started()), Until(slice.ended()), lane},
                           slice.label().empty() ? &submission.label() : &slice.label());
      }
    }
    std::map<int64_t, Row> lanes;
    Pool host;
    for (const auto& slice : slices) {
      const int64_t start = std::get<0>(slice.first);
      const int64_t lane = std::get<2>(slice.first);
      const auto draw = [&](Row& row) {
        const Drawn drawn = row.Take(start, std::get<1>(slice.first));
        events_.Slice(row.track, lane < 0 ? "host" : "device", *slice.second, drawn.start,
                      drawn.end);
      };
      if (lane < 0) {
        DrawInPool(host, "host", start, draw);
        continue;
      }
      if (!lanes.contains(lane)) lanes[lane] = NewRow(NameLane(lane, activity.copy_lane()));
      draw(lanes[lane]);
    }
  }

  void AddQueues(const internal::Activity& activity) {
    std::map<uint64_t, Row> queues;
    std::vector<const Traced*> unqueued;
    for (const Traced& submission : activity.submissions()) {
      const uint64_t queue = submission.queue();
      if (queue == 0) {
        unqueued.push_back(&submission);
        continue;
      }
      if (!queues.contains(queue)) queues[queue] = NewRow(absl::StrCat("queue ", queue));
      AddSubmission(submission, queues[queue]);
    }
    std::ranges::stable_sort(unqueued, {}, &Traced::submitted);
    Pool pool;
    for (const Traced* submission : unqueued) {
      DrawInPool(pool, "no queue", At(submission->submitted()),
                 [&](Row& row) { AddSubmission(*submission, row); });
    }
  }

  // A queue's work overlaps, so each is drawn from where the one before it ends.
  void AddSubmission(const Traced& submission, Row& row) {
    const absl::Status status = ipc::FromMessage(submission.status());
    // One that has no work finishes without starting.
    const bool ran = submission.started() != 0 || (submission.finished() != 0 && status.ok());
    const int64_t finished = Until(submission.finished());
    const int64_t started = submission.started() != 0 ? At(submission.started()) : finished;
    std::vector<std::pair<const char*, std::string>> about;
    if (!submission.waits().empty()) about.emplace_back("waits", ListPoints(submission.waits()));
    if (!submission.signals().empty()) {
      about.emplace_back("signals", ListPoints(submission.signals()));
    }
    if (submission.finished() == 0) about.emplace_back("unfinished", submission.blocked_on());
    if (const int64_t submitted = At(submission.submitted());
        !ran || started > std::max(submitted, row.free)) {
      const Drawn drawn = row.Take(submitted, started);
      events_.Slice(row.track, "waiting", "waiting: " + submission.label(), drawn.start, drawn.end,
                    about);
    }
    if (ran) {
      const Drawn drawn = row.Take(started, finished);
      events_.Slice(row.track, "running", submission.label(), drawn.start, drawn.end, about);
      if (submission.finished() != 0) runs_.push_back({&submission, drawn});
    }
    if (status.ok()) return;
    events_.Instant(row.track, "failure", "failed: " + submission.label(), finished,
                    {{{"code", absl::StatusCodeToString(status.code())},
                      {"cause", std::string(status.message())}}});
  }

  void AddArrows() {
    // By timeline and value: the first run to signal that value or a higher one.
    std::map<std::pair<uint64_t, uint64_t>, const Run*> first;
    const auto keep_earlier = [](const Run*& kept, const Run* other) {
      if (kept == nullptr || other->submission->finished() < kept->submission->finished()) {
        kept = other;
      }
    };
    for (const Run& run : runs_) {
      if (run.submission->status().code() != 0) continue;
      for (const v1::TimelinePoint& signal : run.submission->signals()) {
        keep_earlier(first[{signal.timeline(), signal.value()}], &run);
      }
    }
    for (auto higher = first.rbegin(); higher != first.rend(); ++higher) {
      const auto lower = std::next(higher);
      if (lower != first.rend() && lower->first.first == higher->first.first) {
        keep_earlier(lower->second, higher->second);
      }
    }
    for (const Run& run : runs_) {
      for (const v1::TimelinePoint& wait : run.submission->waits()) {
        const auto found = first.lower_bound({wait.timeline(), wait.value()});
        if (found != first.end() && found->first.first == wait.timeline() && wait.value() > 0) {
          AddArrow(*found->second, run, wait);
        }
      }
    }
  }

  void AddArrow(const Run& from, const Run& to, const v1::TimelinePoint& wait) {
    // Otherwise the host met the wait, or work from before the trace did.
    if (&from == &to || from.submission->finished() > to.submission->finished()) return;
    const int64_t arrives = std::max(to.drawn.start, from.drawn.start + kMargin) + kMargin;
    if (arrives > to.drawn.end - kMargin) return;
    events_.Arrow(NamePoint(wait), from.drawn.track, std::min(from.drawn.end, arrives) - kMargin,
                  to.drawn.track, arrives);
  }

  const int64_t start_;
  const int64_t length_;
  TraceEvents events_;
  uint32_t process_ = 0;
  uint32_t last_thread_ = ipc::kMaxDevices;
  std::vector<Run> runs_;
};

}  // namespace

std::string WriteChromeTrace(std::span<const DeviceActivity> devices, Time start, Time end,
                             size_t max_bytes) {
  TraceDrawing drawing(start, end, max_bytes);
  for (const DeviceActivity& device : devices) drawing.AddDevice(device);
  return std::move(drawing).Finish();
}

}  // namespace shunter::control
