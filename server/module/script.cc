#include "server/module/script.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "backends/hal/device.h"

namespace shunter::module {
namespace {

struct ByNonWord {
  static absl::string_view Find(absl::string_view text, size_t from) {
    while (from < text.size() && (absl::ascii_isalnum(text[from]) || text[from] == '_')) ++from;
    return text.substr(from, 1);
  }
};

using WordSet = absl::flat_hash_set<std::string>;

void AddWords(const std::string& text, WordSet& words) {
  for (const auto word : absl::StrSplit(text, ByNonWord(), absl::SkipEmpty())) words.emplace(word);
}

// From every string but those that are known to be no expression.
void AddWords(const google::protobuf::Message& message, WordSet& words) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const Field*> fields;
  reflection.ListFields(message, &fields);
  for (const Field* field : fields) {
    const std::string& name = field->name();
    if (name == "label" || name == "buffer" || name == "kernel" || name == "message" ||
        name == "callback" || name == "plugin" || name == "file") {
      continue;
    }
    const bool repeated = field->is_repeated();
    for (int i = 0; i < (repeated ? reflection.FieldSize(message, field) : 1); ++i) {
      if (field->type() == Field::TYPE_STRING) {
        AddWords(repeated ? reflection.GetRepeatedString(message, field, i)
                          : reflection.GetString(message, field),
                 words);
      } else if (field->type() == Field::TYPE_MESSAGE) {
        AddWords(repeated ? reflection.GetRepeatedMessage(message, field, i)
                          : reflection.GetMessage(message, field),
                 words);
      }
    }
  }
}

class Cutter {
 public:
  Cutter(Script& script, bool dispatches_indirectly)
      : script_(script),
        dimensions_(script.names.size()),
        dispatches_indirectly_(dispatches_indirectly) {}

  void Cut() {
    Open();
    AddBlock(script_.program->commands(), script_.program->scratch());
    for (Script::Stage& stage : script_.stages) {
      stage.next = SkipIdle(stage.next);
      stage.otherwise = SkipIdle(stage.otherwise);
    }
    for (const Use& use : uses_) {
      const bool kept = use.kept || use.stages.size() > 1;
      const Script::Scratch scratch = {use.declared,
                                       kept ? std::optional(script_.kept_buffers++) : std::nullopt};
      for (const uint32_t stage : use.stages) script_.stages[stage].scratch.push_back(scratch);
    }
    for (Script::Stage& stage : script_.stages) FindVariables(stage);
    for (uint32_t place = 0; place < script_.stages.size(); ++place) FindReach(place);
  }

 private:
  struct Use {
    const v1::Scratch* declared = nullptr;
    // How many loops its declaration lies within.
    int loops = 0;
    bool kept = false;
    std::set<uint32_t> stages;
  };

  uint32_t current() const { return script_.stages.size() - 1; }

  uint32_t Open() {
    script_.stages.emplace_back();
    return current();
  }

  void Follow() {
    script_.stages.back().next = current() + 1;
    Open();
  }

  // Whether the command can join the current stage. Reads in a row share one step.
  bool Fits(const v1::Command& command) const {
    const Script::Stage& stage = script_.stages.back();
    if (!stage.reads.empty()) return command.has_read();
    return !stage.action || command.has_if_() || command.has_while_();
  }

  uint32_t VariableNamed(const std::string& name) {
    std::vector<std::string>& names = script_.names;
    const uint32_t variable = std::ranges::find(names, name) - names.begin();
    if (variable == names.size()) names.push_back(name);
    return variable;
  }

  void AddBlock(const google::protobuf::RepeatedPtrField<v1::Command>& commands,
                const google::protobuf::RepeatedPtrField<v1::Scratch>& buffers) {
    for (const v1::Scratch& scratch : buffers) {
      places_[scratch.name()] = uses_.size();
      uses_.push_back({&scratch, loops_});
    }
    Add(commands);
    for (const v1::Scratch& scratch : buffers) places_.erase(scratch.name());
  }

  // The host cannot reach a lane's scratch, and a loop may leave something for its next pass.
  void Note(const std::string& buffer, bool for_host) {
    const auto place = places_.find(buffer);
    if (place == places_.end()) return;
    Use& use = uses_[place->second];
    use.stages.insert(current());
    use.kept |= for_host || loops_ > use.loops;
  }

  void Add(const google::protobuf::RepeatedPtrField<v1::Command>& block) {
    for (const v1::Command& command : block) {
      const ListedCommand listed = {&command, count_++};
      if (!Fits(command)) Follow();
      if (command.has_read()) {
        AddRead(listed);
      } else if (command.has_if_()) {
        AddIf(listed);
      } else if (command.has_while_()) {
        AddWhile(listed);
      } else if (command.has_host_call() || FileTransferOf(command) != nullptr) {
        AddAction(listed);
      } else {
        if (command.dispatch().has_counts() && !dispatches_indirectly_) ReadCounts(listed);
        script_.stages.back().commands.push_back(listed);
        const std::vector<ListedCommand> with_splices = ListCommands(command);
        count_ += static_cast<int>(with_splices.size()) - 1;
        for (const ListedCommand& each : with_splices) {
          for (const Operand& operand : OperandsOf(*each.command)) Note(operand.buffer(), false);
        }
      }
    }
  }

  void AddRead(const ListedCommand& listed) {
    const v1::Read& read = listed.command->read();
    // Its offset may use what the reads before it have found.
    if (!script_.stages.back().reads.empty() &&
        !std::ranges::all_of(read.from().offset(), absl::ascii_isdigit)) {
      Follow();
    }
    script_.stages.back().reads.push_back({listed, VariableNamed(read.name())});
    Note(read.from().buffer(), true);
  }

  void ReadCounts(const ListedCommand& listed) {
    // No expression can have these names.
    const uint32_t first = VariableNamed("counts[0]");
    VariableNamed("counts[1]");
    VariableNamed("counts[2]");
    const v1::Dispatch& dispatch = listed.command->dispatch();
    for (int axis = 0; axis < dispatch.grid_size(); ++axis) {
      script_.stages.back().reads.push_back({listed, first + axis, axis});
    }
    Note(dispatch.counts().buffer(), true);
    Follow();
    script_.stages.back().grid = first;
  }

  void AddAction(const ListedCommand& listed) {
    script_.stages.back().action = listed;
    const std::vector<Operand> operands = OperandsOf(*listed.command);
    for (const Operand& operand : operands) Note(operand.buffer(), true);
    if (std::ranges::any_of(operands, &Operand::written)) Follow();
  }

  // Ends the current stage with the test, and returns that stage.
  uint32_t Test(const ListedCommand& listed, uint32_t next) {
    script_.stages.back().test = listed;
    script_.stages.back().next = next;
    Note(ConditionOf(*listed.command).buffer(), true);
    return current();
  }

  void AddIf(const ListedCommand& listed) {
    const uint32_t test = Test(listed, current() + 1);
    Open();
    const v1::If& branch = listed.command->if_();
    AddBlock(branch.then(), branch.then_scratch());
    const uint32_t end_of_then = current();
    const uint32_t start_of_else = Open();
    AddBlock(branch.else_(), branch.else_scratch());
    const uint32_t end_of_else = current();
    const uint32_t after = Open();
    script_.stages[test].otherwise = start_of_else;
    script_.stages[end_of_then].next = script_.stages[end_of_else].next = after;
  }

  void AddWhile(const ListedCommand& listed) {
    const uint32_t body = current() + 1;
    const uint32_t first_test = Test(listed, body);
    Open();
    ++loops_;
    AddBlock(listed.command->while_().body(), listed.command->while_().scratch());
    --loops_;
    const uint32_t last_test = Test(listed, body);
    script_.stages[last_test].repeats = true;
    const uint32_t after = Open();
    script_.stages[first_test].otherwise = script_.stages[last_test].otherwise = after;
  }

  uint32_t SkipIdle(uint32_t place) const {
    while (place != Script::kEnd) {
      const Script::Stage& stage = script_.stages[place];
      if (!stage.commands.empty() || !stage.reads.empty() || stage.action || stage.test) break;
      place = stage.next;
    }
    return place;
  }

  // Any word in a command's text may be a variable. One too many only costs a plan for each value.
  void FindVariables(Script::Stage& stage) const {
    if (script_.names.size() == dimensions_) return;
    WordSet words;
    for (const ListedCommand& listed : stage.commands) AddWords(*listed.command, words);
    for (const Script::Read& read : stage.reads) {
      const v1::Command& command = *read.command.command;
      AddWords(command.read().from().offset(), words);
      AddWords(command.dispatch(), words);
    }
    if (stage.action) AddWords(*stage.action->command, words);
    for (int axis = 0; stage.grid && axis < stage.commands[0].command->dispatch().grid_size();
         ++axis) {
      words.insert(script_.names[*stage.grid + axis]);
    }
    for (const Script::Scratch& scratch : stage.scratch) AddWords(scratch.declared->size(), words);
    if (stage.test) {
      AddWords(ConditionOf(*stage.test->command).offset(), words);
      AddWords(stage.test->command->while_().cap(), words);
    }
    for (uint32_t place = dimensions_; place < script_.names.size(); ++place) {
      if (words.contains(script_.names[place])) stage.variables.push_back(place);
    }
  }

  void FindReach(uint32_t start) {
    std::vector<uint32_t> reach;
    std::set<int> loops;
    std::set<uint32_t> variables;
    bool leads_on = false;
    const auto add = [&](uint32_t place) {
      if (place == Script::kEnd) return false;
      if (std::ranges::count(reach, place) > 0) return true;
      const Script::Stage& stage = script_.stages[place];
      if (!stage.reads.empty() || stage.action || reach.size() == hal::Flow::kMaxStages ||
          loops.size() == hal::Flow::kMaxLoops) {
        return false;
      }
      if (stage.test && stage.test->command->has_while_()) loops.insert(stage.test->number);
      variables.insert(stage.variables.begin(), stage.variables.end());
      reach.push_back(place);
      return true;
    };
    if (script_.stages[start].test) add(start);
    // It grows meanwhile.
    for (size_t done = 0; done != reach.size();) {
      const Script::Stage& stage = script_.stages[reach[done++]];
      for (const uint32_t successor : {stage.next, stage.otherwise}) leads_on |= add(successor);
    }
    if (!leads_on) return;
    script_.stages[start].reach = std::move(reach);
    script_.stages[start].reach_variables.assign(variables.begin(), variables.end());
  }

  Script& script_;
  const uint32_t dimensions_;
  const bool dispatches_indirectly_;
  std::vector<Use> uses_;
  // In `uses_`, of the scratch that is in scope.
  absl::flat_hash_map<std::string_view, size_t> places_;
  int loops_ = 0;
  int count_ = 0;
};

}  // namespace

Script Script::Of(const EntryPoint& entry_point, const v1::Program& program,
                  bool dispatches_indirectly) {
  Script script = {&program, entry_point.dimension_names()};
  if (NameHostStep(program.commands(), dispatches_indirectly) != nullptr) {
    Cutter(script, dispatches_indirectly).Cut();
    return script;
  }
  Stage& stage = script.stages.emplace_back(Stage{ListOuterCommands(program.commands())});
  for (const v1::Scratch& scratch : program.scratch()) stage.scratch.push_back({&scratch});
  return script;
}

const char* NameHostStep(const google::protobuf::RepeatedPtrField<v1::Command>& commands,
                         bool dispatches_indirectly) {
  for (const v1::Command& command : commands) {
    if (command.has_read() || command.has_if_() || command.has_while_()) {
      return "a read, an if or a while";
    }
    if (command.has_host_call()) return "a host call";
    if (FileTransferOf(command) != nullptr) return "a file transfer";
    if (command.dispatch().has_counts() && !dispatches_indirectly) return "an indirect dispatch";
  }
  return nullptr;
}

bool HasHostSteps(const v1::Program& program) {
  return NameHostStep(program.commands()) != nullptr;
}

bool HasLoop(const v1::Program& program) {
  return std::ranges::any_of(ListCommands(program), [](const ListedCommand& listed) {
    return listed.command->has_while_();
  });
}

const v1::View& ConditionOf(const v1::Command& command) {
  return command.has_if_() ? command.if_().condition() : command.while_().condition();
}

}  // namespace shunter::module
