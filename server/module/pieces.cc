#include "server/module/pieces.h"

#include <utility>

#include "backends/hal/memory.h"
#include "server/module/dependencies.h"

namespace shunter::module {
namespace {

// Null unless the command is a library call.
const hal::View* ResultOf(const hal::Command& command) {
  return std::visit(
      [](const auto& operation) -> const hal::View* {
        if constexpr (requires { operation.out; }) return &operation.out;
        return nullptr;
      },
      command.operation);
}

// The whole elements within the range.
hal::View ElementsIn(hal::Range range, DataType type) {
  const uint64_t element = SizeOf(type);
  const uint64_t first = (range.offset + element - 1) / element;
  const uint64_t end = std::max(first, (range.offset + range.size) / element);
  range.offset = first * element;
  range.size = (end - first) * element;
  return {range, type, {static_cast<int64_t>(end - first)}, {1}};
}

}  // namespace

std::vector<WrittenTypes> PrepareToWatch(const BufferTypes& types,
                                         std::span<const uint64_t> scratch_sizes, hal::Plan& plan) {
  std::vector<WrittenTypes> written;
  std::vector<bool> used(scratch_sizes.size());
  for (hal::Command& command : std::exchange(plan.commands, {})) {
    WrittenTypes own;
    for (const auto& [range, writes] : AccessesOf(command)) {
      const bool scratch = range->space == hal::Range::Space::kScratch;
      const uint32_t index = range->index;
      if (scratch && !used[index] && range->size > 0 && IsFloat(types.scratch[index])) {
        used[index] = true;
        plan.commands.push_back(
            {command.label, hal::Fill{{.index = index, .size = scratch_sizes[index]}}});
        written.emplace_back();
      }
      own.push_back(writes ? (scratch ? types.scratch : types.bindings)[index]
                           : DataType::kUnspecified);
    }
    plan.commands.push_back(std::move(command));
    written.push_back(std::move(own));
  }
  return written;
}

std::vector<Piece> TakeApart(hal::Plan& plan, std::span<const WrittenTypes> written) {
  std::vector<Piece> pieces;
  for (hal::Command& command : std::exchange(plan.commands, {})) {
    Piece piece = {{.label = plan.label}};
    piece.plan.bindings = plan.bindings;
    piece.plan.bindings.push_back({plan.scratch_size, hal::kAlignment, true});
    const std::vector<Access> accesses = AccessesOf(command);
    for (const Access& access : accesses) {
      if (access.range->space != hal::Range::Space::kScratch) continue;
      access.range->space = hal::Range::Space::kBinding;
      access.range->index = plan.bindings.size();
    }
    if (!written.empty()) {
      const hal::View* result = ResultOf(command);
      if (result != nullptr) piece.watched.push_back(*result);
      const WrittenTypes& types = written[pieces.size()];
      for (size_t i = 0; result == nullptr && i < types.size(); ++i) {
        if (!IsFloat(types[i])) continue;
        hal::View view = ElementsIn(*accesses[i].range, types[i]);
        if (view.range.size > 0) piece.watched.push_back(std::move(view));
      }
    }
    piece.plan.commands.push_back(std::move(command));
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

}  // namespace shunter::module
