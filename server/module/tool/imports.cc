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

NameSet FindCalled(const v1::Manifest& importer) {
  NameSet called;
  for (const auto* list : {&importer.functions(), &importer.entry_points()}) {
    for (const v1::EntryPoint& caller : *list) {
      for (const v1::Program& program : caller.programs()) {
        for (const auto& [command, number] : ListCommands(program)) {
          if (command->has_call()) called.insert(command->call().function());
        }
      }
    }
  }
  for (const v1::EntryPoint& own : importer.functions()) called.erase(own.name());
  return called;
}

class Extractor {
 public:
  Extractor(const v1::Manifest& source, const std::string& name)
      : source_(source), prefix_(name + ".") {
    for (const v1::Weight& weight : source.weights()) weights_.insert(weight.name());
  }

  absl::StatusOr<v1::Manifest> Extract(const NameSet& called) && {
    for (const std::string& function : called) {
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
    return std::move(parts_);
  }

 private:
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
    NameSet* wanted = kind == "function"                     ? &wanted_functions_
                      : kind == "kernel"                     ? &wanted_kernels_
                      : kind == "buffer" || kind == "weight" ? &wanted_weights_
                                                             : nullptr;
    if (wanted == nullptr) return;
    const std::string name = message.GetReflection()->GetString(message, &field);
    if (wanted == &wanted_weights_ && !weights_.contains(name)) return;
    wanted->insert(name);
    message.GetReflection()->SetString(&message, &field, prefix_ + name);
  }

  const v1::Manifest& source_;
  const std::string prefix_;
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
  return Extractor(source, name).Extract(FindCalled(importer));
}

}  // namespace shunter::module
