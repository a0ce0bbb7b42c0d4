#include "server/module/tool/targets.h"

#include <algorithm>
#include <set>

#include "server/module/code.h"
#include "server/module/operands.h"

namespace shunter::module {
namespace {

template <typename Item, typename Predicate>
void EraseIf(google::protobuf::RepeatedPtrField<Item>& items, Predicate unwanted) {
  items.erase(std::remove_if(items.begin(), items.end(), unwanted), items.end());
}

void ForEachCommand(const v1::Manifest& manifest, const auto& visit) {
  for (const auto* list : {&manifest.functions(), &manifest.entry_points()}) {
    for (const v1::EntryPoint& entry_point : *list) {
      for (const v1::Program& program : entry_point.programs()) {
        for (const auto& [command, number] : ListCommands(program)) visit(*command);
      }
    }
  }
}

std::set<std::string> BuffersInUse(const v1::Manifest& manifest) {
  std::set<std::string> names;
  ForEachCommand(manifest, [&](const v1::Command& command) {
    for (const Operand& operand : OperandsOf(command)) names.insert(operand.buffer());
  });
  return names;
}

// Returns the names of those that it removes.
std::vector<std::string> RemovePrograms(const std::string& target,
                                        google::protobuf::RepeatedPtrField<v1::EntryPoint>& list) {
  std::vector<std::string> removed;
  for (v1::EntryPoint& entry_point : list) {
    for (v1::Program& program : *entry_point.mutable_programs()) {
      EraseIf(*program.mutable_targets(),
              [&](const std::string& listed) { return listed == target; });
    }
    EraseIf(*entry_point.mutable_programs(),
            [](const auto& program) { return program.targets().empty(); });
    if (entry_point.programs().empty()) removed.push_back(entry_point.name());
  }
  EraseIf(list, [](const auto& entry) { return entry.programs().empty(); });
  return removed;
}

}  // namespace

std::vector<std::string> RemoveTarget(const std::string& target, v1::Manifest& manifest) {
  const std::set<std::string> used_before = BuffersInUse(manifest);
  RemovePrograms(target, *manifest.mutable_functions());
  std::vector<std::string> removed = RemovePrograms(target, *manifest.mutable_entry_points());
  std::set<std::string> plugins;
  ForEachCommand(manifest,
                 [&](const v1::Command& command) { plugins.insert(command.host_call().plugin()); });
  for (v1::Kernel& kernel : *manifest.mutable_kernels()) {
    if (target == "cpu" && plugins.contains(kernel.name())) continue;
    EraseIf(*kernel.mutable_code(), [&](const v1::Code& code) { return TargetOf(code) == target; });
  }
  EraseIf(*manifest.mutable_kernels(),
          [](const v1::Kernel& kernel) { return kernel.code().empty(); });
  const std::set<std::string> used_now = BuffersInUse(manifest);
  EraseIf(*manifest.mutable_weights(), [&](const v1::Weight& weight) {
    return used_before.contains(weight.name()) && !used_now.contains(weight.name());
  });
  return removed;
}

bool HasTarget(const v1::Manifest& manifest, const std::string& target) {
  return std::ranges::any_of(manifest.entry_points(), [&](const v1::EntryPoint& entry_point) {
    return std::ranges::any_of(entry_point.programs(), [&](const v1::Program& program) {
      return ListsTarget(program, target);
    });
  });
}

}  // namespace shunter::module
