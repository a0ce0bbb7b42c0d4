#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>

#include "absl/status/statusor.h"
#include "server/control/alarm.h"
#include "server/control/call.h"
#include "server/control/state.h"
#include "server/control/stored_module.h"

namespace shunter::control {

// `sequence "chat"`, or `sequence 7`.
std::string LabelOf(const Sequence& sequence);

// Every module's sequences: the state that each has, and whose turn it is to use it. One goes at
// its end, when it has been idle too long, or with its module. Thread-safe. It outlives the
// modules.
class Sequences {
 public:
  // It must not block.
  using Turn = std::function<void(std::shared_ptr<State>)>;

  // Puts a call at the end of its sequence's line. `link` is where a start makes the state; for any
  // other call it is empty, or where the caller needs the state to be. If the line was empty this
  // returns the state. Otherwise it returns null, and `turn` gets the state later.
  absl::StatusOr<std::shared_ptr<State>> Join(StoredModule& module, const Sequence& sequence,
                                              const Link& link, Turn turn);
  // Ends the turn of a call that has joined.
  void Leave(const StoredModule& module, const Sequence& sequence);

  size_t size() const;

 private:
  using Key = std::tuple<uint64_t, std::string, uint32_t, Sequence::Origin, std::string>;

  struct Line {
    // What the next call to join would continue. Null after an end.
    std::shared_ptr<State> state;
    bool busy = false;
    std::list<std::function<void()>> waiting;
    // If it is not busy.
    Time expires = kNever;
  };

  static Key KeyOf(const StoredModule& module, const Sequence& sequence);
  static absl::Status CheckContinues(const Line* line, const Sequence& sequence, const Link& link);
  void Forget(uint64_t module);
  void Expire();

  mutable std::mutex mutex_;
  std::map<Key, Line> lines_;
  Alarm alarm_{[this] { Expire(); }};
};

}  // namespace shunter::control
