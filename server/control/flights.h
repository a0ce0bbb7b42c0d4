#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/clock.h"
#include "base/file.h"
#include "proto/ipc/flight_record.h"

namespace shunter::control {

// A copy of an ipc::FlightRecord::Flight.
struct Flight {
  using State = ipc::FlightRecord::Flight::State;

  State state = State::kNone;
  // kNever unless the device is free to run it.
  Time since = kNever;
  uint64_t module = 0;
  uint64_t id = 0;
  uint64_t client = 0;
  uint64_t step = 0;
};

// The front's view of a worker's FlightRecord. It is exact only once the worker has gone.
class Flights {
 public:
  // `page` is as large as the record.
  explicit Flights(Mapping page) : page_(std::move(page)) {}

  std::vector<Flight> List() const;
  absl::flat_hash_set<uint64_t> ListWritten() const;
  // Whether the lists have everything.
  bool whole() const { return record().left_out == 0; }

 private:
  const ipc::FlightRecord& record() const {
    return *reinterpret_cast<const ipc::FlightRecord*>(page_.bytes().data());
  }

  Mapping page_;
};

}  // namespace shunter::control
