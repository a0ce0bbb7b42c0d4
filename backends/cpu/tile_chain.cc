#include "backends/cpu/tile_chain.h"

#include <algorithm>
#include <thread>
#include <vector>

#include "backends/cpu/dispatch.h"
#include "base/status.h"

namespace shunter::cpu {
namespace {

// A stage, and its arguments that lie in Space::kTile.
struct ChainStage {
  BoundDispatch dispatch;
  std::vector<std::pair<size_t, const hal::BufferArgument*>> tiles;
};

// The kernel indexes from the start of a buffer that does not exist. This is where that start
// would be if the workgroup's piece lay in `scratch`, with the alignment that it has in the whole.
void* StartOfTiled(const hal::BufferArgument& buffer, uint64_t workgroup, std::byte* scratch) {
  const uint64_t skipped = workgroup * buffer.tile;
  const uint64_t block = buffer.range.offset / hal::kAlignment * hal::kAlignment;
  const uint64_t piece = block + (buffer.range.offset + skipped) % hal::kAlignment;
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(scratch) + piece - skipped);
}

}  // namespace

ChainRun::ChainRun(std::span<const hal::Command> commands, const hal::Resources& resources,
                   TiledGemm::Locate locate, uint64_t threads)
    : commands_(commands),
      resources_(resources),
      locate_(locate),
      workgroups_(CountWorkgroups(std::get<hal::Dispatch>(commands.front().operation))),
      share_(std::max<uint64_t>(workgroups_ / threads / 64, 1)) {}

absl::Status ChainRun::Work(std::byte* tile_scratch, const Courtesy& courtesy) {
  std::vector<ChainStage> stages;
  stages.reserve(commands_.size());
  for (const hal::Command& command : commands_) {
    const auto& dispatch = std::get<hal::Dispatch>(command.operation);
    stages.push_back({BoundDispatch(dispatch, resources_, locate_)});
    for (size_t i = 0; i < dispatch.arguments.size(); ++i) {
      const auto* buffer = std::get_if<hal::BufferArgument>(&dispatch.arguments[i]);
      if (buffer == nullptr || buffer->range.space != hal::Range::Space::kTile) continue;
      if (buffer->range.size != 0) stages.back().tiles.emplace_back(i, buffer);
    }
  }
  for (uint64_t workgroup = next_.fetch_add(share_); workgroup < workgroups_;
       workgroup = next_.fetch_add(share_)) {
    for (const uint64_t end = std::min(workgroup + share_, workgroups_); workgroup < end;
         ++workgroup) {
      for (size_t i = 0; i < stages.size(); ++i) {
        for (const auto& [argument, buffer] : stages[i].tiles) {
          stages[i].dispatch.Move(argument, StartOfTiled(*buffer, workgroup, tile_scratch));
        }
        if (const absl::Status status = stages[i].dispatch.Run(workgroup, workgroup + 1);
            !status.ok()) {
          next_ = workgroups_;
          return WithContext(status, commands_[i].label);
        }
      }
    }
    if (courtesy.due()) break;
    if (courtesy.attentive()) std::this_thread::yield();
  }
  return absl::OkStatus();
}

}  // namespace shunter::cpu
