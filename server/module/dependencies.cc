#include "server/module/dependencies.h"

#include <algorithm>
#include <bitset>
#include <map>
#include <utility>

namespace shunter::module {
namespace {

// Commands, counted from the start of their window.
using CommandSet = std::bitset<kDependencyWindow>;

// Who last touched each byte of one buffer.
class History {
 public:
  // Records the access and adds the commands that it conflicts with, which may include `command`.
  void Record(const hal::Range& range, bool written, size_t command, CommandSet& conflicts) {
    const auto begin = SplitAt(range.offset);
    const auto end = SplitAt(range.offset + range.size);
    for (auto it = begin; it != end; ++it) {
      Piece& piece = it->second;
      if (piece.writer) conflicts.set(*piece.writer);
      if (written) conflicts |= piece.readers;
      piece.readers.set(command);
    }
    if (written) {
      pieces_.erase(std::next(begin), end);
      begin->second = {.writer = command};
    }
  }

 private:
  struct Piece {
    std::optional<size_t> writer;
    // Since that write.
    CommandSet readers;
  };
  // By offset. A piece runs up to the next one.
  using Pieces = std::map<uint64_t, Piece>;

  Pieces::iterator SplitAt(uint64_t offset) {
    const auto next = pieces_.upper_bound(offset);
    return pieces_.try_emplace(next, offset, std::prev(next)->second);
  }

  Pieces pieces_ = {{0, {}}};
};

// `window` starts at command `start` of the plan. Returns the commands that nothing in it waits
// for.
std::vector<uint32_t> OrderWindow(std::span<hal::Command> window, size_t start) {
  std::map<std::pair<hal::Range::Space, uint32_t>, History> buffers;
  std::vector<CommandSet> ancestors(window.size());
  CommandSet awaited;
  for (size_t i = 0; i < window.size(); ++i) {
    CommandSet conflicts;
    conflicts[0] = start != 0;
    for (const auto& [range, written] : AccessesOf(window[i])) {
      if (range->size == 0 || range->space == hal::Range::Space::kWeight) continue;
      buffers[{range->space, range->index}].Record(*range, written, i, conflicts);
    }
    conflicts.reset(i);
    // Latest first, since a command can only be implied by a later one.
    std::vector<uint32_t>& after = window[i].after;
    after.clear();
    for (size_t earlier = i; conflicts.any();) {
      while (!conflicts[--earlier]) {
      }
      after.push_back(start + earlier);
      ancestors[i] |= ancestors[earlier];
      ancestors[i].set(earlier);
      conflicts &= ~ancestors[i];
    }
    std::ranges::reverse(after);
    awaited |= ancestors[i];
  }
  std::vector<uint32_t> ends;
  for (size_t i = 0; i < window.size(); ++i) {
    if (!awaited[i]) ends.push_back(start + i);
  }
  return ends;
}

struct AccessLister {
  void operator()(hal::Dispatch& dispatch) {
    for (hal::Argument& argument : dispatch.arguments) {
      if (auto* buffer = std::get_if<hal::BufferArgument>(&argument)) {
        accesses.push_back({&buffer->range, buffer->written});
      }
    }
    if (dispatch.counts) accesses.push_back({&*dispatch.counts});
  }
  void operator()(hal::Copy& copy) { accesses = {{&copy.from}, {&copy.to, true}}; }
  void operator()(hal::Fill& fill) { accesses = {{&fill.to, true}}; }
  void operator()(hal::Gemm& call) {
    accesses = {{&call.a.range}, {&call.b.range}, {&call.out.range, true}};
    Add(call.bias);
    Add(call.addend);
  }
  void operator()(hal::Convolution& call) {
    accesses = {{&call.input.range}, {&call.filter.range}, {&call.out.range, true}};
    Add(call.bias);
    Add(call.addend);
  }
  void operator()(hal::Attention& call) {
    accesses = {
        {&call.query.range}, {&call.key.range}, {&call.value.range}, {&call.out.range, true}};
    Add(call.bias);
  }
  void Add(std::optional<hal::View>& view) {
    if (view) accesses.push_back({&view->range});
  }

  std::vector<Access> accesses;
};

}  // namespace

std::vector<Access> AccessesOf(hal::Command& command) {
  AccessLister lister;
  std::visit(lister, command.operation);
  return std::move(lister.accesses);
}

void FindDependencies(std::span<hal::Command> commands) {
  std::vector<uint32_t> ends;
  for (size_t start = 0; start < commands.size(); start += kDependencyWindow) {
    const auto window =
        commands.subspan(start, std::min(kDependencyWindow, commands.size() - start));
    std::vector<uint32_t> window_ends = OrderWindow(window, start);
    window.front().after = std::exchange(ends, std::move(window_ends));
  }
}

}  // namespace shunter::module
