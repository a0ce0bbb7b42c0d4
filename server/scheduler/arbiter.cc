#include "server/scheduler/arbiter.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/container/inlined_vector.h"

namespace shunter::scheduler {
namespace {

constexpr double InSeconds(Duration time) { return std::chrono::duration<double>(time).count(); }

// Work that has not been timed is taken to fill any budget.
Duration LoadOf(const Estimate* estimate) {
  constexpr Duration kUntimed = std::max(Arbiter::kLowerBudget, Arbiter::kAheadBudget);
  return estimate != nullptr ? estimate->value().value_or(kUntimed) : kUntimed;
}

}  // namespace

Arbiter::Arbiter(const hal::Capabilities& capabilities, std::vector<uint32_t> weights,
                 bool withholds)
    : capabilities_(capabilities),
      weights_(std::move(weights)),
      withholds_(withholds),
      lanes_(capabilities.compute_lanes + 1 + capabilities.model_lanes) {}

void Arbiter::Advance(Time now) {
  if (now <= now_) return;
  const Duration elapsed = now - std::exchange(now_, now);
  if (parties_ < 2) return;
  Charge(elapsed);
  ForgetIdle();
}

// Lanes that run at once share the time equally.
void Arbiter::Charge(Duration elapsed) {
  const auto busy = std::ranges::count_if(lanes_, [](const auto& lane) { return !lane.empty(); });
  for (const std::deque<Piece>& lane : lanes_) {
    if (lane.empty()) continue;
    Party& party = *lane.front().party;
    party.used_ += InSeconds(elapsed) / static_cast<double>(busy) / party.weight_;
    party.level_->front = std::max(party.level_->front, party.used_);
  }
  for (auto& [priority, level] : levels_) {
    for (auto& [tenant, party] : level.parties) {
      if (!party.has_work()) party.used_ = std::max(party.used_, level.front - InSeconds(kCredit));
    }
  }
}

void Arbiter::ForgetIdle() {
  for (auto level = levels_.begin(); level != levels_.end();) {
    parties_ -= std::erase_if(level->second.parties, [&](const auto& each) {
      return !each.second.has_work() && now_ - each.second.served_ >= kRecent;
    });
    level = level->second.parties.empty() ? levels_.erase(level) : std::next(level);
  }
}

Arbiter::Party& Arbiter::Join(int32_t priority, uint32_t tenant) {
  Level& level = levels_[priority];
  const auto [place, added] = level.parties.try_emplace(tenant);
  Party& party = place->second;
  if (!party.has_work()) party.served_ = now_;
  ++party.ready_;
  ++ready_;
  if (added) {
    party.level_ = &level;
    party.weight_ = tenant < weights_.size() ? std::max(weights_[tenant], 1U) : 1;
    party.used_ = level.front;
    ++parties_;
    // Advance does not look at a party that is alone.
    ForgetIdle();
  }
  return party;
}

void Arbiter::Leave(Party& party) {
  --party.ready_;
  --ready_;
}

bool Arbiter::Offer(Taker take) {
  next_deadline_ = kNever;
  if (ready_ == 0) return false;
  if (parties_ == 1) {
    auto& [priority, level] = *levels_.begin();
    const Standing standing = {.terms = TermsOf(priority), .idle = level.issued == 0};
    return OfferParty(level.parties.begin()->second, standing, Duration::max(), take);
  }
  return (levels_.size() > 1 && OfferLevels(Pass::kStarved, take)) ||
         OfferLevels(Pass::kByPriority, take);
}

Arbiter::Terms Arbiter::TermsOf(int32_t priority) const {
  const bool top = priority == levels_.begin()->first;
  const bool urgent = capabilities_.reserves ? priority > 0 : top && levels_.size() > 1;
  return {.urgent = urgent && capabilities_.urgent_lanes > 0, .yields = !top};
}

bool Arbiter::OfferLevels(Pass pass, Taker take) {
  Standing standing;
  for (auto& [priority, level] : levels_) {
    const bool top = priority == levels_.begin()->first;
    standing.terms = TermsOf(priority);
    standing.idle = standing.idle && level.issued == 0;
    if (pass == Pass::kByPriority && standing.outranked && withholds_) break;
    if ((pass == Pass::kByPriority || !top) && OfferLevel(level, standing, pass, take)) return true;
    standing.outranked = standing.outranked || level.issued > 0 || level.has_offer();
  }
  return false;
}

bool Arbiter::OfferLevel(Level& level, const Standing& standing, Pass pass, Taker take) {
  absl::InlinedVector<Party*, 8> order;
  double least = std::numeric_limits<double>::infinity();
  double least_active = least;
  for (auto& [tenant, party] : level.parties) {
    least = std::min(least, party.used_);
    if (party.issued_ > 0 || party.has_offer()) least_active = std::min(least_active, party.used_);
    if (party.ready_ > 0 && (pass == Pass::kByPriority || IsStarved(party))) {
      order.push_back(&party);
    }
  }
  std::ranges::sort(order, {}, [](const Party* party) { return party->used_; });
  for (Party* party : order) {
    if (withholds_ && party->used_ > least_active + InSeconds(kLead)) {
      next_deadline_ = std::min(next_deadline_, now_ + kLead);
      break;
    }
    const Duration room = FindRoom(*party, pass == Pass::kByPriority && standing.terms.yields,
                                   /*ahead=*/party->used_ > least + InSeconds(kLead));
    if (OfferParty(*party, standing, room, take)) return true;
  }
  return false;
}

bool Arbiter::IsStarved(const Party& party) {
  if (party.issued_ > 0) return false;
  const Time due = party.served_ + kPatience;
  if (now_ < due) next_deadline_ = std::min(next_deadline_, due);
  if (now_ < due) return false;
  // Behind one long piece everybody waits, and nobody has been passed over.
  for (const auto& [priority, level] : levels_) {
    if (&level == party.level_) break;
    if (level.last_start < party.served_ && level.has_offer()) return false;
  }
  return true;
}

Duration Arbiter::FindRoom(const Party& party, bool lower, bool ahead) const {
  Duration room = Duration::max();
  // Any other device's lanes hold one piece each, and run them side by side.
  if (!withholds_ || !capabilities_.chains_work) return room;
  if (lower && party.level_->issued > 0) room = kLowerBudget - party.level_->load;
  if (ahead && party.issued_ >= capabilities_.compute_lanes - capabilities_.urgent_lanes) {
    room = std::min(room, kAheadBudget - party.load_);
  }
  return room;
}

bool Arbiter::OfferParty(Party& party, const Standing& standing, Duration room, Taker take) {
  std::array lists = {List::kLanes, List::kModelLanes, List::kPatient};
  // On an idle device a short batch keeps its place in the order.
  if (standing.idle && !party.list(List::kPatient).empty()) {
    std::ranges::sort(lists, {}, [&](List list) {
      return party.list(list).empty() ? UINT64_MAX : party.list(list).begin()->first;
    });
  }
  for (const List list : lists) {
    if (list == List::kPatient && !standing.idle) break;
    for (const auto& [order, candidate] : party.list(list)) {
      if (LoadOf(candidate.estimate) > room) break;
      const Answer answer = take(candidate.id, standing.terms);
      if (answer == Answer::kTaken) return true;
      if (answer == Answer::kNoRoom) break;
    }
  }
  return false;
}

void Arbiter::Started(uint32_t lane, Party& party, Estimate* estimate) {
  const Piece& piece = lanes_[lane].emplace_back(&party, estimate, LoadOf(estimate), now_);
  party.level_->last_start = now_;
  ++party.issued_;
  ++party.level_->issued;
  party.load_ += piece.load;
  party.level_->load += piece.load;
}

void Arbiter::Ended(uint32_t lane, bool succeeded) {
  std::deque<Piece>& pieces = lanes_[lane];
  const auto [party, estimate, load, started] = pieces.front();
  pieces.pop_front();
  if (!pieces.empty()) pieces.front().started = now_;
  // Of two that are seen to end together, the second has no time of its own.
  if (estimate != nullptr && succeeded && now_ > started) estimate->Record(now_ - started);
  --party->issued_;
  --party->level_->issued;
  party->load_ -= load;
  party->level_->load -= load;
  party->served_ = now_;
}

Duration Arbiter::Backlog(uint32_t lane) const {
  Duration backlog = {};
  for (const Piece& piece : lanes_[lane]) {
    if (piece.estimate == nullptr) continue;
    const Duration run = &piece == &lanes_[lane].front() ? now_ - piece.started : Duration();
    backlog += std::max(piece.estimate->value().value_or(Duration()) - run, Duration());
  }
  return backlog;
}

}  // namespace shunter::scheduler
