#include "server/module/functions.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/data_type.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"
#include "server/module/operands.h"
#include "server/module/script.h"

namespace shunter::module {
namespace {

// Of a View or a Parameter.
template <typename Tensor>
std::string DescribeTensor(const Tensor& tensor) {
  return Printable(absl::StrCat(NameOf(static_cast<DataType>(tensor.type())), "[",
                                absl::StrJoin(tensor.shape(), ","), "]"));
}

// Of a Hook or a Splice.
template <typename Place>
std::string DescribePlace(const Place& place) {
  std::vector<std::string> parts;
  for (const auto& tensor : place.read()) parts.push_back("read " + DescribeTensor(tensor));
  for (const auto& tensor : place.write()) parts.push_back("write " + DescribeTensor(tensor));
  return parts.empty() ? "no tensors" : Printable(absl::StrJoin(parts, ", "));
}

constexpr auto kSameTypeAndRank = [](const auto& a, const auto& b) {
  return a.type() == b.type() && a.shape_size() == b.shape_size();
};

template <typename Place>
bool Fits(const Place& place, const v1::Hook& hook) {
  return std::ranges::equal(place.read(), hook.read(), kSameTypeAndRank) &&
         std::ranges::equal(place.write(), hook.write(), kSameTypeAndRank);
}

std::string ListHooks(const Hooks& hooks) {
  const auto name = [](std::string* out, const auto& hook) { *out += hook.first; };
  return hooks.empty() ? "none" : Printable(absl::StrJoin(hooks, ", ", name));
}

absl::Status CheckSameForm(const v1::Hook& first, const v1::Hook& other) {
  if (&first == &other || Fits(other, first)) return absl::OkStatus();
  return Invalid("hook ", Quote(first.name()), " has ", DescribePlace(first), " in one place and ",
                 DescribePlace(other), " in another");
}

absl::Status CheckCallTensors(
    const char* noun, const google::protobuf::RepeatedPtrField<v1::View>& given,
    const google::protobuf::RepeatedPtrField<shunter::v1::Parameter>& declared) {
  if (given.size() != declared.size()) {
    return Invalid("the ", noun, " count is ", given.size(), ", expected ", declared.size());
  }
  for (int i = 0; i < given.size(); ++i) {
    if (kSameTypeAndRank(given[i], declared[i])) continue;
    return Invalid(noun, " ", Quote(declared[i].name()), " is ", DescribeTensor(given[i]),
                   ", expected ", DescribeTensor(declared[i]));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Functions::Add(const v1::EntryPoint& function) {
  if (function.has_onnx()) return Invalid("an ONNX model cannot be called from a program");
  for (const v1::Program& program : function.programs()) {
    if (const char* step = NameHostStep(program.commands())) {
      return Invalid("it has ", step, ", so it cannot be called from a program");
    }
  }
  ASSIGN_OR_RETURN(Hooks hooks, HooksOf(function));
  int64_t parts = 0;
  for (const auto& [name, hook] : hooks) parts += 1 + hook->read_size() + hook->write_size();
  functions_[function.name()] = {&function, std::move(hooks), parts};
  return absl::OkStatus();
}

absl::Status Functions::CheckCall(const v1::Call& call, const v1::Program& caller) {
  const auto found = functions_.find(call.function());
  if (found == functions_.end()) {
    return Invalid("no earlier function is named ", Quote(call.function()));
  }
  const auto& [function, hooks, parts] = found->second;
  hook_parts_ += parts;
  if (hook_parts_ > kMaxHookParts) {
    return Invalid("the module's calls reach over ", kMaxHookParts,
                   " hooks and tensors of hooks, which is the limit");
  }
  const std::string what = "function " + Quote(call.function());
  for (const std::string& target : caller.targets()) {
    const auto serves = [&](const v1::Program& program) { return ListsTarget(program, target); };
    if (std::ranges::none_of(function->programs(), serves)) {
      return Invalid(what, " has no program for ", target);
    }
  }
  RETURN_IF_ERROR(WithContext(CheckCallTensors("input", call.inputs(), function->inputs()), what));
  RETURN_IF_ERROR(
      WithContext(CheckCallTensors("output", call.outputs(), function->outputs()), what));
  std::set<std::string_view> filled;
  for (const v1::Splice& splice : call.splices()) {
    const auto hook = hooks.find(splice.hook());
    if (hook == hooks.end()) {
      return Invalid(what, " has no hook ", Quote(splice.hook()), "; it has ", ListHooks(hooks));
    }
    if (!filled.insert(splice.hook()).second) {
      return Invalid("hook ", Quote(splice.hook()), " has two splices");
    }
    if (Fits(splice, *hook->second)) continue;
    return Invalid("hook ", Quote(splice.hook()), " of ", what, " has ",
                   DescribePlace(*hook->second), ", but the splice has ", DescribePlace(splice));
  }
  return absl::OkStatus();
}

absl::StatusOr<Hooks> Functions::HooksOf(const v1::EntryPoint& entry_point) const {
  Hooks first;
  for (int i = 0; i < entry_point.programs_size(); ++i) {
    ASSIGN_OR_RETURN(const Hooks hooks, HooksOf(entry_point.programs(i)));
    if (i == 0) first = hooks;
    if (!std::ranges::equal(first, hooks, {}, &Hooks::value_type::first,
                            &Hooks::value_type::first)) {
      return Invalid("every program needs the same hooks, but program 0 has ", ListHooks(first),
                     " and program ", i, " has ", ListHooks(hooks));
    }
    for (const auto& [name, hook] : hooks) RETURN_IF_ERROR(CheckSameForm(*first[name], *hook));
  }
  return first;
}

absl::StatusOr<Hooks> Functions::HooksOf(const v1::Program& program) const {
  Hooks hooks;
  // A place that many calls reach is compared once.
  std::set<const v1::Hook*> seen;
  const auto add = [&](const v1::Hook& hook) -> absl::Status {
    if (!seen.insert(&hook).second) return absl::OkStatus();
    const v1::Hook& first = *hooks.emplace(hook.name(), &hook).first->second;
    if (hooks.size() > kMaxHooks)
      return Invalid("a program is over the limit of ", kMaxHooks, " hooks");
    return CheckSameForm(first, hook);
  };
  for (const auto& [command, number] : ListCommands(program)) {
    if (command->has_hook()) RETURN_IF_ERROR(add(command->hook()));
    if (!command->has_call()) continue;
    Hooks empty = functions_.at(command->call().function()).hooks;
    for (const v1::Splice& splice : command->call().splices()) empty.erase(splice.hook());
    for (const auto& [name, hook] : empty) RETURN_IF_ERROR(add(*hook));
  }
  return hooks;
}

absl::Status CheckSpliceAlone(const v1::Splice& splice) {
  if (const char* step = NameHostStep(splice.commands())) {
    return Invalid("a splice cannot have ", step);
  }
  for (const std::string& name : splice.dimensions()) {
    const auto sets = [&](const auto& tensor) {
      return std::ranges::count(tensor.shape(), name) > 0;
    };
    if (std::ranges::any_of(splice.read(), sets) || std::ranges::any_of(splice.write(), sets))
      continue;
    return Invalid("dimension ", Quote(name), " does not stand alone as an axis of any tensor");
  }
  return absl::OkStatus();
}

std::vector<v1::Hook> SummariseHooks(const v1::Manifest& manifest, const Hooks& hooks,
                                     const v1::EntryPoint& entry_point) {
  std::map<std::string_view, v1::Hook> summaries;
  for (const auto& [name, hook] : hooks) summaries[name] = *hook;
  const auto merge = [](const auto& views, auto& summary) {
    for (int i = 0; i < views.size(); ++i) {
      for (int axis = 0; axis < views[i].shape_size(); ++axis) {
        std::string& extent = *summary[i].mutable_shape(axis);
        const bool fixed =
            extent == views[i].shape(axis) && std::ranges::all_of(extent, absl::ascii_isdigit);
        if (!fixed) extent = kOpenExtent;
      }
    }
  };
  const auto visit = [&](const v1::EntryPoint& owner) {
    for (const v1::Program& program : owner.programs()) {
      for (const auto& [command, number] : ListCommands(program)) {
        const auto found = summaries.find(command->hook().name());
        if (found == summaries.end() || !Fits(command->hook(), found->second)) continue;
        merge(command->hook().read(), *found->second.mutable_read());
        merge(command->hook().write(), *found->second.mutable_write());
      }
    }
  };
  visit(entry_point);
  if (!hooks.empty()) std::ranges::for_each(manifest.functions(), visit);
  std::vector<v1::Hook> list;
  list.reserve(summaries.size());
  for (auto& [name, summary] : summaries) list.push_back(std::move(summary));
  return list;
}

std::string DescribeTensors(const v1::Hook& hook) { return DescribePlace(hook); }

}  // namespace shunter::module
