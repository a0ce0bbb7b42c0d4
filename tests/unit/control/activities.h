// Builds what workers would say of their submissions.
#pragma once

#include <initializer_list>
#include <string>
#include <utility>

#include "server/control/activity.h"

namespace shunter::control {

using TestPoints = std::initializer_list<std::pair<uint64_t, uint64_t>>;

inline void SetPoint(uint64_t timeline, uint64_t value, v1::TimelinePoint& point) {
  point.set_timeline(timeline);
  point.set_value(value);
}

// Adds one that has not started.
inline internal::Activity::Submission& AddWork(DeviceActivity& device, const std::string& label,
                                               uint64_t queue, TestPoints waits = {},
                                               TestPoints signals = {}) {
  internal::Activity::Submission& submission = *device.activity.add_submissions();
  submission.set_id(device.activity.submissions_size());
  submission.set_label(label);
  submission.set_queue(queue);
  for (const auto& [timeline, value] : waits) SetPoint(timeline, value, *submission.add_waits());
  for (const auto& [timeline, value] : signals)
    SetPoint(timeline, value, *submission.add_signals());
  return submission;
}

}  // namespace shunter::control
