// What real workers seldom produce. tests/e2e/test_trace.py has the rest.
#include "server/control/chrome_trace.h"

#include <nlohmann/json.hpp>

#include "gmock/gmock.h"
#include "tests/unit/control/activities.h"

namespace shunter::control {
namespace {

struct Event {
  std::string name;
  double thread = 0;
  double start = 0;
  double end = 0;
};

std::vector<Event> DrawEvents(const DeviceActivity& device, const std::string& category,
                              size_t max_bytes = 1 << 20) {
  const std::string json =
      WriteChromeTrace({&device, 1}, Time(), Time() + std::chrono::seconds(1), max_bytes);
  const nlohmann::json trace = nlohmann::json::parse(json);
  std::vector<Event> events;
  for (const nlohmann::json& event : trace.at("traceEvents")) {
    if (event.value("cat", "") != category) continue;
    const double start = event.value("ts", 0.0);
    events.push_back(
        {event.value("name", ""), event.value("tid", 0.0), start, start + event.value("dur", 0.0)});
  }
  return events;
}

// In microseconds.
void SetRun(int64_t started, int64_t finished, internal::Activity::Submission& submission) {
  submission.set_submitted(1);
  submission.set_started(started * 1000);
  submission.set_finished(finished * 1000);
  internal::Activity::Slice& slice = *submission.add_slices();
  slice.set_lane(0);
  slice.set_started(submission.started());
  slice.set_ended(submission.finished());
}

TEST(ChromeTrace, ChainedWorkDoesNotOverlapAndABatchIsDrawnOnce) {
  DeviceActivity device = {"cuda:0"};
  SetRun(10, 50, AddWork(device, "first", 1));
  SetRun(11, 70, AddWork(device, "second", 1));
  SetRun(11, 70, AddWork(device, "second", 2));
  for (const char* category : {"running", "device"}) {
    const std::vector<Event> events = DrawEvents(device, category);
    ASSERT_EQ(events.size(), category == std::string("device") ? 2 : 3);
    EXPECT_EQ(events[0].thread, events[1].thread);
    EXPECT_LT(events[0].end, events[1].start);
    EXPECT_NEAR(events[1].end, 70, 0.001);
  }
}

TEST(ChromeTrace, ArrowComesFromTheFirstSignalThatMeetsTheWait) {
  DeviceActivity device = {"cuda:0"};
  SetRun(10, 20, AddWork(device, "too low", 1, {}, {{9, 1}}));
  SetRun(30, 40, AddWork(device, "meets it", 2, {}, {{9, 5}}));
  SetRun(50, 60, AddWork(device, "too late", 3, {}, {{9, 2}}));
  SetRun(70, 80, AddWork(device, "waits", 4, {{9, 2}, {8, 1}}));
  const std::vector<Event> ends = DrawEvents(device, "signal");
  ASSERT_EQ(ends.size(), 2);
  EXPECT_NEAR(ends[0].start, 40, 0.01);
  EXPECT_NEAR(ends[1].start, 70, 0.01);
}

TEST(ChromeTrace, AnyLabelStaysText) {
  DeviceActivity device = {"cpu:0"};
  SetRun(10, 20, AddWork(device, "\"},\\\n", 1));
  EXPECT_THAT(DrawEvents(device, "running").at(0).name, testing::StartsWith("\"},\\"));
}

TEST(ChromeTrace, SaysWhatItLeavesOut) {
  DeviceActivity device = {"cpu:0"};
  for (int i = 1; i <= 100; ++i) SetRun(i, i + 1, AddWork(device, "a", 1));
  device.activity.set_truncated(true);
  EXPECT_LT(DrawEvents(device, "device", 2000).size(), 30);
  const std::vector<Event> notices = DrawEvents(device, "notice", 2000);
  ASSERT_EQ(notices.size(), 2);
  EXPECT_THAT(notices[0].name, testing::HasSubstr("left out"));
  EXPECT_THAT(notices[1].name, testing::HasSubstr("cut short"));
}

}  // namespace
}  // namespace shunter::control
