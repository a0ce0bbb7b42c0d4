#pragma once

#include <list>
#include <memory>
#include <string>
#include <string_view>

#include "server/control/call.h"
#include "server/control/worker.h"

namespace shunter::control {

// Copies between the front's memory and buffers, in order. They go a piece at a time, so that none
// holds up its worker's other replies.
class Copies {
 public:
  // The front's memory stays valid until Run is done.
  void AddRead(const Place& from, char* to);
  void AddWrite(std::string_view from, const Place& to);

  bool empty() const { return left_.empty(); }

  // Ends at the first failure, and leaves the list empty. This must stay until `done` is called.
  void Run(Done done);

 private:
  struct Copy {
    Place place;
    std::string_view from;
    char* to = nullptr;
    uint64_t done = 0;
  };

  std::list<Copy> left_;
  std::string read_;
};

}  // namespace shunter::control
