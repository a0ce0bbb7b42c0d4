#include "backends/vulkan/command_cache.h"

#include <algorithm>

#include "backends/vulkan/program.h"

namespace shunter::vulkan {
namespace {

template <typename Visit>
void ForEachSpan(const hal::Operation& operation, const Visit& visit) {
  if (const auto* run = std::get_if<hal::Run>(&operation)) {
    std::ranges::for_each(run->bindings, visit);
  } else if (const auto* transfer = std::get_if<hal::Transfer>(&operation)) {
    visit(transfer->from);
    visit(transfer->to);
  } else if (const auto* clear = std::get_if<hal::Clear>(&operation)) {
    visit(clear->to);
  }
}

constexpr size_t kMostEntries = 256;
// Over all entries. It holds two of the longest programs.
constexpr uint64_t kMostSteps = 1 << 17;

bool IsRun(const hal::Operation& operation) { return std::holds_alternative<hal::Run>(operation); }

const Program& ProgramOf(const hal::Run& run) { return static_cast<Program&>(*run.executable); }

// Each once.
std::vector<VkBuffer> ListExternal(std::span<const hal::Operation> operations) {
  std::vector<VkBuffer> buffers;
  const auto add = [&](const hal::Span& span) {
    const Memory& memory = MemoryOf(span);
    if (memory.external && std::ranges::count(buffers, memory.region.buffer) == 0) {
      buffers.push_back(memory.region.buffer);
    }
  };
  for (const hal::Operation& operation : operations) ForEachSpan(operation, add);
  return buffers;
}

}  // namespace

absl::StatusOr<std::vector<CommandCache::Recorded>> CommandCache::Find(
    std::span<const hal::Operation> operations, const Memory* scratch) {
  std::vector<Recorded> found;
  while (!operations.empty()) {
    const size_t count =
        std::max<size_t>(std::ranges::find_if(operations, IsRun) - operations.begin(), 1);
    const std::span part = operations.first(count);
    ASSIGN_OR_RETURN(found.emplace_back(), keeps_ ? FindOne(part, scratch) : Record(part, scratch));
    operations = operations.subspan(count);
  }
  return found;
}

absl::StatusOr<CommandCache::Recorded> CommandCache::FindOne(
    std::span<const hal::Operation> operations, const Memory* scratch) {
  Entry entry = {.steps = operations.size()};
  const auto add = [&](const hal::Span& span) {
    entry.key.insert(entry.key.end(), {MemoryOf(span).serial, span.offset, span.size});
  };
  for (const hal::Operation& operation : operations) {
    entry.key.push_back(operation.index());
    if (const auto* run = std::get_if<hal::Run>(&operation)) {
      entry.key.push_back(ProgramOf(*run).id);
      if (ProgramOf(*run).scratch_size > 0) entry.key.push_back(scratch->serial);
      entry.steps = ProgramOf(*run).steps.size();
    } else if (const auto* clear = std::get_if<hal::Clear>(&operation)) {
      entry.key.push_back(clear->byte);
    }
    ForEachSpan(operation, add);
  }
  if (const auto found = entries_.find(entry.key); found != entries_.end()) {
    recent_.splice(recent_.begin(), recent_, found->second);
    return recent_.front().commands;
  }
  if (const auto* run = std::get_if<hal::Run>(&operations.front())) {
    entry.life = ProgramOf(*run).life;
  }
  DropDead();
  while (!recent_.empty() &&
         (recent_.size() == kMostEntries || steps_ + entry.steps > kMostSteps)) {
    steps_ -= recent_.back().steps;
    entries_.erase(recent_.back().key);
    recent_.pop_back();
  }
  ASSIGN_OR_RETURN(entry.commands, Record(operations, scratch));
  steps_ += entry.steps;
  recent_.push_front(std::move(entry));
  entries_[recent_.front().key] = recent_.begin();
  return recent_.front().commands;
}

void CommandCache::DropDead() {
  std::erase_if(recent_, [this](const Entry& entry) {
    if (!entry.life || !entry.life->expired()) return false;
    steps_ -= entry.steps;
    entries_.erase(entry.key);
    return true;
  });
}

absl::StatusOr<CommandCache::Recorded> CommandCache::Record(
    std::span<const hal::Operation> operations, const Memory* scratch) {
  ASSIGN_OR_RETURN(Commands commands, Commands::Begin(context_, pool_.get(), patterns_, keeps_));
  const std::vector<VkBuffer> external = ListExternal(operations);
  commands.Acquire(external);
  for (const hal::Operation& operation : operations) {
    if (&operation != operations.data()) commands.Barrier();
    if (const auto* run = std::get_if<hal::Run>(&operation)) {
      ProgramOf(*run).Record(run->bindings, scratch, commands);
    } else if (const auto* transfer = std::get_if<hal::Transfer>(&operation)) {
      commands.Copy(RegionOf(transfer->from), RegionOf(transfer->to));
    } else if (const auto* clear = std::get_if<hal::Clear>(&operation)) {
      commands.Fill(RegionOf(clear->to), clear->byte);
    } else {
      return absl::InternalError("a device that has loaded no ONNX model was given one to run");
    }
  }
  commands.Release(external);
  RETURN_IF_ERROR(commands.End());
  return std::make_shared<const Commands>(std::move(commands));
}

}  // namespace shunter::vulkan
