#include "server/control/flights.h"

#include <algorithm>
#include <span>

namespace shunter::control {
namespace {

auto UsedPart(const auto& places, size_t used) {
  return std::span(places).first(std::min(used, places.size()));
}

}  // namespace

std::vector<Flight> Flights::List() const {
  std::vector<Flight> list;
  for (const auto& flight : UsedPart(record().flights, record().flights_used)) {
    const uint32_t state = flight.state;
    if (state == Flight::State::kNone || state > Flight::State::kIssuing) continue;
    const int64_t since = flight.since;
    list.push_back({static_cast<Flight::State>(state),
                    since > 0 ? Time(std::chrono::nanoseconds(since)) : kNever, flight.module,
                    flight.id, flight.client, flight.step});
  }
  return list;
}

absl::flat_hash_set<uint64_t> Flights::ListWritten() const {
  absl::flat_hash_set<uint64_t> handles;
  for (const auto& handle : UsedPart(record().written, record().written_used)) {
    handles.insert(handle.load());
  }
  handles.erase(0);
  return handles;
}

}  // namespace shunter::control
