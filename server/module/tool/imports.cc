#include "server/module/tool/imports.h"

#include <algorithm>
#include <set>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/code.h"
#include "server/module/invalid.h"
#include "server/module/operands.h"

namespace shunter::module {
namespace {

using NameSet = std::set<std::string>;

// The importer's names.
struct Mentions {
  // But for its own.
  NameSet functions;
  NameSet kernels;
  NameSet buffers;
  NameSet declared_weights;
};

Mentions FindMentions(const v1::Manifest& importer) {
  Mentions mentions;
  for (const auto* list : {&importer.functions(), &importer.entry_points()}) {
    for (const v1::EntryPoint& caller : *list) {
      for (const v1::Program& program : caller.programs()) {
        for (const auto& [command, number] : ListCommands(program)) {
          if (command->has_call()) mentions.functions.insert(command->call().function());
          if (command->has_dispatch()) mentions.kernels.insert(command->dispatch().kernel());
          if (command->has_host_call()) mentions.kernels.insert(command->host_call().plugin());
          for (const Operand& each : OperandsOf(*command)) mentions.buffers.insert(each.buffer());
        }
      }
    }
  }
  for (const v1::EntryPoint& own : importer.functions()) mentions.functions.erase(own.name());
  for (const v1::Weight& own : importer.weights()) mentions.declared_weights.insert(own.name());
  return mentions;
}

class Extractor {
 public:
  Extractor(const v1::Manifest& source, const std::string& name, Mentions importer)
      : source_(source), prefix_(name + "."), importer_(std::move(importer)) {
    for (const v1::Weight& weight : source.weights()) weights_.insert(weight.name());
  }

  absl::StatusOr<v1::Manifest> Extract() && {
    for (const std::string& function : importer_.functions) {
      if (function.starts_with(prefix_)) RETURN_IF_ERROR(Want(function.substr(prefix_.size())));
    }
    // Callers first, since they tell which of the earlier functions are wanted.
    auto& functions = *parts_.mutable_functions();
    for (const auto* list : {&source_.entry_points(), &source_.functions()}) {
      for (auto each = list->rbegin(); each != list->rend(); ++each) {
        if (Take(*each, wanted_functions_, functions)) Rename(*functions.rbegin());
      }
    }
    std::reverse(functions.pointer_begin(), functions.pointer_end());
    for (const v1::Weight& weight : source_.weights()) {
      Take(weight, wanted_weights_, *parts_.mutable_weights());
    }
    for (const v1::Kernel& kernel : source_.kernels()) {
      if (!Take(kernel, wanted_kernels_, *parts_.mutable_kernels())) continue;
      for (v1::Code& code : *parts_.mutable_kernels()->rbegin()->mutable_code()) {
        code.set_symbol(SymbolOf(kernel, code));
      }
    }
    RETURN_IF_ERROR(CheckPrivate("weight", parts_.weights(), importer_.buffers));
    RETURN_IF_ERROR(CheckPrivate("kernel", parts_.kernels(), importer_.kernels));
    return std::move(parts_);
  }

 private:
  static absl::Status CheckPrivate(const char* noun, const auto& items, const NameSet& mentioned) {
    for (const auto& item : items) {
      if (!mentioned.contains(item.name())) continue;
      return Invalid("a command names its ", noun, " ", Quote(item.name()),
                     "; only its entry points can be used");
    }
    return absl::OkStatus();
  }

  absl::Status Want(const std::string& entry_point) {
    wanted_functions_.insert(entry_point);
    const auto& known = source_.entry_points();
    if (std::ranges::count(known, entry_point, &v1::EntryPoint::name) > 0) return absl::OkStatus();
    const auto name = [](std::string* out, const v1::EntryPoint& each) { *out += each.name(); };
    return Invalid("the module has no entry point ", Quote(entry_point), "; it has ",
                   absl::StrJoin(known, ", ", name));
  }

  template <typename Item>
  bool Take(const Item& item, const NameSet& wanted,
            google::protobuf::RepeatedPtrField<Item>& list) const {
    if (!wanted.contains(item.name())) return false;
    Item& copy = *list.Add() = item;
    copy.set_name(prefix_ + item.name());
    return true;
  }

  // Renames, and wants, whatever the message and those within it refer to.
  void Rename(google::protobuf::Message& message) {
    const google::protobuf::Reflection& fields = *message.GetReflection();
    std::vector<const google::protobuf::FieldDescriptor*> present;
    fields.ListFields(message, &present);
    for (const auto* field : present) {
      if (field->message_type() == nullptr) {
        RenameField(message, *field);
      } else if (!field->is_repeated()) {
        Rename(*fields.MutableMessage(&message, field));
      } else {
        for (int i = 0; i < fields.FieldSize(message, field); ++i) {
          Rename(*fields.MutableRepeatedMessage(&message, field, i));
        }
      }
    }
  }

  void RenameField(google::protobuf::Message& message,
                   const google::protobuf::FieldDescriptor& field) {
    const std::string& kind = field.name();
    const auto* type = message.GetDescriptor();
    const bool buffer = kind == "buffer" || kind == "weight" || kind == "length" ||
                        (kind == "name" && (type == v1::Scratch::descriptor() ||
                                            type == shunter::v1::Parameter::descriptor()));
    const bool kernel = kind == "kernel" || kind == "plugin";
    if (!buffer && !kernel && kind != "function") return;
    const std::string name = message.GetReflection()->GetString(message, &field);
    if (!buffer) {
      (kernel ? wanted_kernels_ : wanted_functions_).insert(name);
    } else if (weights_.contains(name)) {
      wanted_weights_.insert(name);
    } else if (!importer_.declared_weights.contains(name)) {
      // A function's own buffers keep their names, unless a weight would clash.
      return;
    }
    message.GetReflection()->SetString(&message, &field, prefix_ + name);
  }

  const v1::Manifest& source_;
  const std::string prefix_;
  const Mentions importer_;
  NameSet weights_;
  // By their names in the source.
  NameSet wanted_functions_;
  NameSet wanted_kernels_;
  NameSet wanted_weights_;
  v1::Manifest parts_;
};

}  // namespace

absl::StatusOr<v1::Manifest> ExtractCalled(const v1::Manifest& source, const std::string& name,
                                           const v1::Manifest& importer) {
  return Extractor(source, name, FindMentions(importer)).Extract();
}

}  // namespace shunter::module
