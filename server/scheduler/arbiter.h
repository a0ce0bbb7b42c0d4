// Says whose ready work a device takes next, and whose must wait although there is room. Like the
// scheduler, it has no clock and no threads. docs/scheduling.md gives the rules.
//
// A party is one tenant's work at one priority. Its costs grow with the number of recent parties,
// and with nothing else. While there is one, work goes in the order in which it became ready.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backends/hal/device.h"
#include "base/clock.h"
#include "server/scheduler/estimate.h"
#include "server/scheduler/submission.h"

namespace shunter::scheduler {

class Arbiter {
 private:
  struct Level;

 public:
  // A party counts for this long after its last work.
  static constexpr Duration kRecent = std::chrono::seconds(5);
  // The most work of one priority that a GPU holds while a higher is recent, or else one piece.
  static constexpr Duration kLowerBudget = std::chrono::microseconds(200);
  // A party that has had nothing on the device for this long goes next, whatever its priority,
  // once each higher priority that is waiting has had a turn in that time.
  static constexpr Duration kPatience = std::chrono::milliseconds(50);
  // These two are device time over weight: how far a tenant may run ahead of one that has work, and
  // how far one that has none may fall behind.
  static constexpr Duration kLead = std::chrono::milliseconds(2);
  static constexpr Duration kCredit = std::chrono::milliseconds(10);
  // The most that a device holds of a tenant that is ahead, or else one piece for each lane.
  static constexpr Duration kAheadBudget = std::chrono::milliseconds(1);

  enum class List {
    kLanes,
    kModelLanes,
    // Batches that would rather grow, and go only if the device has nothing as urgent to do.
    kPatient,
  };

  struct Candidate {
    SubmissionId id = 0;
    // May be null.
    const Estimate* estimate = nullptr;
  };

  // By the order in which they became ready.
  using Candidates = std::map<uint64_t, Candidate>;

  // It lasts while it has work that is ready or on the device.
  class Party {
   public:
    // Ready work is put here for as long as nothing else keeps it from the device.
    Candidates& list(List list) { return lists_[static_cast<size_t>(list)]; }

   private:
    friend class Arbiter;

    bool has_work() const { return ready_ + issued_ > 0; }
    bool has_offer() const { return !lists_[0].empty() || !lists_[1].empty(); }

    std::array<Candidates, 3> lists_;
    Level* level_ = nullptr;
    double weight_ = 1;
    // Seconds of the device, over its weight.
    double used_ = 0;
    size_t ready_ = 0;
    size_t issued_ = 0;
    Duration load_ = {};
    // When its work last ended, or it last came to have some.
    Time served_;
  };

  struct Terms {
    // It takes an urgent lane.
    bool urgent = false;
    // It stops at its yield points for work on those.
    bool yields = false;
  };

  enum class Answer {
    kTaken,
    kNotThisOne,
    // Nothing else on its list would find a lane either.
    kNoRoom,
  };
  using Taker = absl::FunctionRef<Answer(SubmissionId, Terms)>;

  // Unless `withholds`, it only puts work in order. `weights` are by tenant, and 1 if absent.
  Arbiter(const hal::Capabilities& capabilities, std::vector<uint32_t> weights, bool withholds);

  // Comes before the other calls whenever time has passed.
  void Advance(Time now);

  // Work is ready, and then is no longer.
  Party& Join(int32_t priority, uint32_t tenant);
  void Leave(Party& party);

  // Offers work in order until some is taken, and returns whether any was.
  bool Offer(Taker take);
  // When an Offer that was not taken might be, even if nothing happens.
  Time next_deadline() const { return next_deadline_; }

  // `estimate` may be null, and lasts until Ended, which is for the lane's oldest work.
  void Started(uint32_t lane, Party& party, Estimate* estimate);
  void Ended(uint32_t lane, bool succeeded);
  // How much longer the lane's work is expected to take, at the least.
  Duration Backlog(uint32_t lane) const;

 private:
  struct Level {
    std::map<uint32_t, Party> parties;
    size_t issued = 0;
    Duration load = {};
    // The most that any of its parties has used.
    double front = 0;
    Time last_start = Time::min();

    bool has_offer() const {
      return std::ranges::any_of(parties, [](const auto& one) { return one.second.has_offer(); });
    }
  };

  struct Piece {
    Party* party = nullptr;
    Estimate* estimate = nullptr;
    // What it adds to the loads.
    Duration load;
    // When it came to the head of its lane.
    Time started;
  };

  // Where a level stands.
  struct Standing {
    Terms terms;
    // A higher level has work on the device, or waiting for it.
    bool outranked = false;
    // The device has no work of this level or a higher.
    bool idle = true;
  };

  enum class Pass { kStarved, kByPriority };

  void Charge(Duration elapsed);
  void ForgetIdle();
  Terms TermsOf(int32_t priority) const;
  bool OfferLevels(Pass pass, Taker take);
  bool OfferLevel(Level& level, const Standing& standing, Pass pass, Taker take);
  bool IsStarved(const Party& party);
  // How much more of the party's work the device may hold, by estimated time.
  Duration FindRoom(const Party& party, bool lower, bool ahead) const;
  static bool OfferParty(Party& party, const Standing& standing, Duration room, Taker take);

  const hal::Capabilities capabilities_;
  const std::vector<uint32_t> weights_;
  const bool withholds_;
  // The most urgent first.
  std::map<int32_t, Level, std::greater<>> levels_;
  size_t parties_ = 0;
  size_t ready_ = 0;
  std::vector<std::deque<Piece>> lanes_;
  Time now_;
  Time next_deadline_ = kNever;
};

}  // namespace shunter::scheduler
