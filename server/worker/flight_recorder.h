#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "backends/hal/device.h"
#include "base/file.h"
#include "proto/ipc/flight_record.h"
#include "server/worker/work.h"

namespace shunter::worker {

// Stands between the executor and the device's Issue and Poll, and keeps the ipc::FlightRecord. The
// record stays as it was when the device was lost.
//
// It also holds pieces of work back, in order, so that those of a module on probation are alone on
// the device. For the scheduler thread only.
class FlightRecorder {
 public:
  explicit FlightRecorder(hal::Device& device) : device_(device) {}

  // Before any work. Without it, this only passes the calls on.
  absl::Status Keep(int fd, const internal::KeepFlightRecord& request, Time now);

  // The submission has come by a client's ring.
  void SetOrigin(uint64_t id, uint64_t client, uint64_t step);
  // The submission is part of the next Issue.
  void Board(uint64_t id, const Work& work);
  void Finish(uint64_t id);

  // As the device's.
  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                    std::span<const hal::Operation> operations);
  void Poll(std::vector<hal::Completion>& completions);

 private:
  using State = ipc::FlightRecord::Flight::State;
  static constexpr uint32_t kNowhere = UINT32_MAX;

  // The free places in one of the record's arrays.
  class Places {
   public:
    // kNowhere if there is none.
    uint32_t Take(std::atomic<uint32_t>& used, size_t size);
    void Free(uint32_t place) { free_.push_back(place); }

   private:
    std::vector<uint32_t> free_;
    uint32_t used_ = 0;
  };

  struct Flight {
    uint64_t client = 0;
    uint64_t step = 0;
    bool started = false;
    uint32_t place = kNowhere;
    absl::InlinedVector<uint32_t, 2> written;
  };
  struct Member {
    uint32_t place = kNowhere;
    // What it is in between pieces.
    State resting = State::kPaused;
  };
  // One Issue.
  struct Piece {
    absl::InlinedVector<Member, 1> members;
    absl::InlinedVector<hal::Ticket, 2> waits;
    uint32_t lane = 0;
    std::span<const hal::Operation> operations;
    bool alone = false;
    // The record has its start.
    bool timed = false;
  };
  struct Lane {
    // Those on the device.
    std::deque<Piece> pieces;
    uint64_t issued = 0;
    uint64_t ended = 0;
  };

  void Start(uint64_t id, const Work& work, Flight& flight);
  bool MayLaunch(const Piece& piece) const { return on_device_ == 0 || (!piece.alone && !alone_); }
  void Launch(Piece piece);
  bool HasEnded(const hal::Ticket& ticket) const {
    return lanes_[ticket.lane].ended >= ticket.sequence;
  }
  bool WaitsAreOver(const Piece& piece) const;
  void Show(const Member& member, State state, Time since = {});
  void CountLeftOut(int change);

  hal::Device& device_;
  Mapping page_;
  ipc::FlightRecord* record_ = nullptr;
  bool frozen_ = false;
  uint32_t left_out_ = 0;
  Places flight_places_;
  Places written_places_;
  absl::flat_hash_map<uint64_t, Flight> flights_;

  Piece boarding_;
  std::vector<Lane> lanes_;
  size_t on_device_ = 0;
  // What is on the device must stay alone.
  bool alone_ = false;
  std::deque<Piece> held_;
  absl::flat_hash_set<uint64_t> suspects_;
  Time probation_ends_;
};

}  // namespace shunter::worker
