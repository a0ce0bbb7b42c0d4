#include "server/control/spread.h"

#include <algorithm>
#include <tuple>

namespace shunter::control {

Spread PlanSpread(std::span<const Peer> peers) {
  Spread spread;
  if (peers.empty()) return spread;
  uint32_t lightest = UINT32_MAX;
  for (size_t index = 0; index < peers.size(); ++index) {
    if (peers[index].presence != Presence::kLoaded) continue;
    spread.callable.push_back(index);
    lightest = std::min(lightest, peers[index].load);
  }
  const auto loading = std::ranges::find(peers, Presence::kLoading, &Peer::presence);
  const auto best = std::ranges::min_element(peers, {}, [](const Peer& peer) {
    return std::tuple(peer.presence != Presence::kAbsent, !peer.suits, peer.load);
  });
  if (spread.callable.empty()) {
    spread.callable.push_back((loading != peers.end() ? loading : best) - peers.begin());
  } else if (loading == peers.end() && best->presence == Presence::kAbsent && best->suits &&
             best->load < lightest) {
    spread.grow = best - peers.begin();
  }
  return spread;
}

}  // namespace shunter::control
