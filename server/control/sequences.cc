#include "server/control/sequences.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/limits.h"

namespace shunter::control {

std::string LabelOf(const Sequence& sequence) {
  const bool number = sequence.origin == Sequence::Origin::kKServeNumber;
  return "sequence " + (number ? sequence.id : Quote(sequence.id));
}

absl::StatusOr<std::shared_ptr<State>> Sequences::Join(StoredModule& module,
                                                       const Sequence& sequence, const Link& link,
                                                       Turn turn) {
  if (sequence.id.empty()) return absl::InvalidArgumentError("the call's sequence has no id");
  if (sequence.id.size() > kMaxSequenceIdBytes) {
    return absl::InvalidArgumentError(absl::StrCat("the sequence's id has ", sequence.id.size(),
                                                   " bytes; the limit is ", kMaxSequenceIdBytes));
  }
  if (sequence.start) module.WhenGone([this, key = module.key()] { Forget(key); });
  Key key = KeyOf(module, sequence);
  const std::lock_guard lock(mutex_);
  const auto found = lines_.find(key);
  Line* line = found == lines_.end() ? nullptr : &found->second;
  if (!sequence.start) RETURN_IF_ERROR(CheckContinues(line, sequence, link));
  if (line == nullptr) {
    if (lines_.size() >= kMaxSequences) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the daemon has ", kMaxSequences, " sequences, which is the limit"));
    }
    line = &lines_[std::move(key)];
  }
  if (line->waiting.size() >= kMaxWaitingCalls) {
    return absl::ResourceExhaustedError(absl::StrCat(LabelOf(sequence), " has ", kMaxWaitingCalls,
                                                     " calls waiting, which is the limit"));
  }
  std::shared_ptr<State> state =
      sequence.start ? std::make_shared<State>(link, sequence.tenant) : line->state;
  line->state = sequence.end ? nullptr : state;
  if (!std::exchange(line->busy, true)) return state;
  line->waiting.emplace_back(
      [turn = std::move(turn), state = std::move(state)]() mutable { turn(std::move(state)); });
  return nullptr;
}

Sequences::Key Sequences::KeyOf(const StoredModule& module, const Sequence& sequence) {
  return {module.key(), sequence.name, sequence.tenant, sequence.origin, sequence.id};
}

absl::Status Sequences::CheckContinues(const Line* line, const Sequence& sequence,
                                       const Link& link) {
  if (line == nullptr || !line->state) {
    return absl::NotFoundError("the module has no " + LabelOf(sequence) +
                               ": it was never started, has ended or was idle too long, or the "
                               "module has been replaced");
  }
  const std::string& home = line->state->link().worker->device();
  if (!link.worker || link.worker->device() == home) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(LabelOf(sequence), " is on ", home,
                                                 ", but the call is for ", link.worker->device()));
}

void Sequences::Leave(const StoredModule& module, const Sequence& sequence) {
  std::unique_lock lock(mutex_);
  const auto found = lines_.find(KeyOf(module, sequence));
  Line& line = found->second;
  if (!line.waiting.empty()) {
    const std::function<void()> next = std::move(line.waiting.front());
    line.waiting.pop_front();
    lock.unlock();
    next();
  } else if (line.state) {
    line.busy = false;
    line.expires = Clock::now() + sequence.idle.value_or(kUsualSequenceIdle);
    alarm_.Set(line.expires);
  } else {
    lines_.erase(found);
  }
}

size_t Sequences::size() const {
  const std::lock_guard lock(mutex_);
  return lines_.size();
}

// None is busy, since a call holds its module.
void Sequences::Forget(uint64_t module) {
  const std::lock_guard lock(mutex_);
  std::erase_if(lines_, [&](const auto& entry) { return std::get<0>(entry.first) == module; });
}

void Sequences::Expire() {
  const std::lock_guard lock(mutex_);
  const Time now = Clock::now();
  std::erase_if(lines_, [&](const auto& entry) {
    const Line& line = entry.second;
    if (line.busy) return false;
    if (line.expires > now) alarm_.Set(line.expires);
    return line.expires <= now;
  });
}

}  // namespace shunter::control
