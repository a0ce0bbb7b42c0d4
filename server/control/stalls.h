#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "server/control/alarm.h"
#include "server/control/chain_text.h"
#include "server/control/shared_timeline.h"
#include "server/control/stall_policy.h"

namespace shunter::control {

class Session;

// Looks at what the workers' submissions wait for: to fail cycles, to log long waits, and to
// explain one to a client. It looks only after work with timelines has come, or when StallPolicy
// asks. Thread-safe.
class Stalls {
 public:
  using ListSessions = std::function<std::vector<std::shared_ptr<Session>>()>;
  using Explained = std::function<void(std::string)>;

  Stalls(const Supervisor& supervisor, ListSessions list_sessions)
      : supervisor_(supervisor), list_sessions_(std::move(list_sessions)) {}

  // A worker has been given such work. Cheap.
  void Stir();

  // As ExplainWait, in shunter.proto. `explained` is called once, perhaps on another thread.
  void Explain(std::shared_ptr<Session> asker, std::shared_ptr<SharedTimeline> timeline,
               uint64_t value, Explained explained);

  // The waits that have lasted StallPolicy::kLongWait, as of a few seconds ago.
  uint64_t stalled() const { return stalled_; }
  // All that it has failed.
  uint64_t cycles() const { return cycles_; }

 private:
  struct Question {
    std::shared_ptr<Session> asker;
    std::shared_ptr<SharedTimeline> timeline;
    uint64_t value = 0;
    Explained explained;
  };

  // These run on the alarm's thread.
  void Look();
  static std::string Answer(const Question& question, std::span<const DeviceActivity> snapshot,
                            const WaitGraph& graph);
  void Break(std::span<const Chain> cycles) const;

  const Supervisor& supervisor_;
  const ListSessions list_sessions_;
  StallPolicy policy_;
  std::atomic<uint64_t> stalled_ = 0;
  std::atomic<uint64_t> cycles_ = 0;
  std::atomic<bool> stirred_ = false;
  // From a Stir to the look.
  std::atomic<Duration> pause_ = StallPolicy::kConfirmation;
  std::mutex mutex_;
  std::vector<Question> questions_;
  Alarm alarm_{[this] { Look(); }};
};

}  // namespace shunter::control
