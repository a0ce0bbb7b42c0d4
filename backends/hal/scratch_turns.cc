#include "backends/hal/scratch_turns.h"

#include <algorithm>

namespace shunter::hal {

ScratchTurns::Turn ScratchTurns::Take(Ticket ticket, uint64_t size, std::span<const Ticket> waits,
                                      bool must_share) {
  Turn turn = {.slot = Scratch::SlotOf(ticket.lane), .waits = {waits.begin(), waits.end()}};
  Scratch::Block block = must_share ? nullptr : scratch_.Own(ticket.lane, size);
  if (block == nullptr) {
    turn.slot = Scratch::kSharedSlot;
    block = scratch_.shared();
    const auto follows_latest = [this](const Ticket& other) {
      return other.lane == latest_->ticket.lane && other.sequence >= latest_->ticket.sequence;
    };
    if (latest_ && !follows_latest(ticket) && std::ranges::none_of(waits, follows_latest)) {
      turn.waits.push_back(latest_->ticket);
      // One lane can always stay in the shared block, so none need leave if the other is leaving.
      if (scratch_.Own(latest_->ticket.lane, latest_->size) == nullptr) Provide({ticket, size});
    }
    if (ticket.lane >= first_urgent_) Provide({ticket, size});
    latest_ = {ticket, size};
  }
  turn.memory = block.get();
  held_[ticket.lane].push_back({ticket.sequence, std::move(block)});
  return turn;
}

void ScratchTurns::Provide(const Use& use) {
  if (providing_ || !scratch_.MayProvide(use.size)) return;
  providing_ = true;
  thread_.Post([this, use] {
    scratch_.Provide(use.ticket.lane, use.size);
    providing_ = false;
  });
}

void ScratchTurns::Retire(std::span<const Completion> completions) {
  for (const Completion& completion : completions) {
    const Ticket& ticket = completion.ticket;
    if (ticket.lane >= held_.size()) continue;
    std::deque<Held>& held = held_[ticket.lane];
    if (held.empty() || held.front().sequence != ticket.sequence) continue;
    if (latest_ && latest_->ticket == ticket) latest_.reset();
    // Freeing a block that has been replaced is slow.
    if (Scratch::Block& block = held.front().block; block.use_count() == 1) {
      thread_.Post([unwanted = std::move(block)] {});
    }
    held.pop_front();
  }
}

}  // namespace shunter::hal
