#include "server/module/tile_chains.h"

#include <algorithm>
#include <map>
#include <vector>

#include "backends/hal/memory.h"
#include "base/status.h"
#include "server/module/container.h"
#include "server/module/dependencies.h"
#include "server/module/invalid.h"
#include "server/module/library_call.h"
#include "server/module/limits.h"

namespace shunter::module {
namespace {

using BufferArguments = std::vector<hal::BufferArgument*>;

// None unless the command is a dispatch that has a tile.
BufferArguments BuffersIfTiled(hal::Command& command) {
  BufferArguments buffers;
  if (auto* dispatch = std::get_if<hal::Dispatch>(&command.operation)) {
    for (hal::Argument& argument : dispatch->arguments) {
      if (auto* buffer = std::get_if<hal::BufferArgument>(&argument)) buffers.push_back(buffer);
    }
  }
  if (std::ranges::none_of(buffers, &hal::BufferArgument::tile)) buffers.clear();
  return buffers;
}

// Of one buffer: whether each workgroup has the same piece of both.
bool SameTiles(const hal::BufferArgument& a, const hal::BufferArgument& b) {
  return a.tile != 0 && a.tile == b.tile && a.range.offset == b.range.offset;
}

bool MayJoin(const BufferArguments& chain, const BufferArguments& next) {
  if (next.empty() || chain.size() + next.size() > kMaxChainBuffers) return false;
  for (const hal::BufferArgument* a : chain) {
    for (const hal::BufferArgument* b : next) {
      const bool conflict = (a->written || b->written) && Overlap(a->range, b->range);
      if (conflict && !SameTiles(*a, *b)) return false;
    }
  }
  return true;
}

// `uses` counts each scratch buffer's in the whole plan. Returns the bytes that a workgroup needs.
uint64_t KeepInTiles(const BufferArguments& chain, const std::map<uint32_t, size_t>& uses) {
  std::map<uint32_t, BufferArguments> by_buffer;
  for (hal::BufferArgument* argument : chain) {
    const hal::Range& range = argument->range;
    if (range.space == hal::Range::Space::kScratch) by_buffer[range.index].push_back(argument);
  }
  uint64_t size = 0;
  for (const auto& [index, arguments] : by_buffer) {
    const hal::BufferArgument first = *arguments.front();
    const auto alike = [&](const hal::BufferArgument* other) { return SameTiles(first, *other); };
    if (arguments.size() != uses.at(index) || !std::ranges::all_of(arguments, alike)) continue;
    uint64_t piece = 0;
    for (hal::BufferArgument* argument : arguments) {
      hal::Range& range = argument->range;
      piece = std::max(piece, std::min(first.tile, range.size));
      range = {hal::Range::Space::kTile, 0, size + range.offset % hal::kAlignment, range.size};
    }
    size += RoundUp(piece, hal::kAlignment) + hal::kAlignment;
  }
  return size;
}

}  // namespace

absl::Status ChainTiles(hal::Plan& plan) {
  std::map<uint32_t, size_t> uses;
  for (hal::Command& command : plan.commands) {
    for (const auto& [range, written] : AccessesOf(command)) {
      if (range->space == hal::Range::Space::kScratch) ++uses[range->index];
    }
  }
  const auto grid = [&](uint32_t i) {
    return std::get<hal::Dispatch>(plan.commands[i].operation).grid;
  };
  for (uint32_t end = 0; end < plan.commands.size();) {
    const uint32_t begin = end++;
    BufferArguments buffers = BuffersIfTiled(plan.commands[begin]);
    if (buffers.empty()) continue;
    for (; end < plan.commands.size(); ++end) {
      const BufferArguments next = BuffersIfTiled(plan.commands[end]);
      if (!MayJoin(buffers, next) || grid(end) != grid(begin)) break;
      buffers.insert(buffers.end(), next.begin(), next.end());
    }
    const uint64_t size = KeepInTiles(buffers, uses);
    if (std::cmp_greater(size, kMaxBytes)) {
      return Invalid(plan.commands[begin].label, ": its tiles are over the size limit of ",
                     FormatBytes(kMaxBytes));
    }
    plan.chains.push_back({begin, end, size});
  }
  return absl::OkStatus();
}

}  // namespace shunter::module
