#pragma once

#include <sys/types.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "base/clock.h"
#include "base/file.h"
#include "proto/ipc/gpu_reading.h"

namespace shunter::control {

// NVML's figures, from a child that is started when they are first asked for. So a driver that
// hangs or crashes costs only those figures. Thread-safe.
class GpuWatch {
 public:
  using Readings = std::map<std::string, ipc::GpuReading>;

  ~GpuWatch() { EndChild(); }

  // By UUID, less the cards that have not answered. It blocks for up to a second or two.
  Readings Read(const std::set<std::string>& uuids);

 private:
  struct Sample {
    Time taken;
    ipc::GpuReading reading;
  };

  absl::Status Refresh(const std::set<std::string>& uuids);
  absl::Status Collect(Duration patience);
  // Gives its status, as waitpid does.
  int EndChild();

  std::mutex mutex_;
  pid_t child_ = 0;
  UniqueFd socket_;
  Time next_start_;
  // The questions that it has yet to answer, and when the first was put.
  std::deque<std::string> asked_;
  Time asked_at_;
  std::map<std::string, Sample> samples_;
};

}  // namespace shunter::control
