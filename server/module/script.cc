#include "server/module/script.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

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
    if (name == "label" || name == "buffer" || name == "kernel" || name == "message") continue;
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
  explicit Cutter(Script& script) : script_(script), dimensions_(script.names.size()) {}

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
      // Reads in a row share one step.
      if (!command.has_read() && !script_.stages.back().reads.empty()) {
        script_.stages.back().next = current() + 1;
        Open();
      }
      if (command.has_read()) {
        AddRead(listed);
      } else if (command.has_if_()) {
        AddIf(listed);
      } else if (command.has_while_()) {
        AddWhile(listed);
      } else {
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
      script_.stages.back().next = current() + 1;
      Open();
    }
    std::vector<std::string>& names = script_.names;
    const uint32_t variable = std::ranges::find(names, read.name()) - names.begin();
    if (variable == names.size()) names.push_back(read.name());
    script_.stages.back().reads.push_back({listed, variable});
    Note(read.from().buffer(), true);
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
      if (!stage.commands.empty() || !stage.reads.empty() || stage.test) break;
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
      AddWords(read.command.command->read().from().offset(), words);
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

  Script& script_;
  const uint32_t dimensions_;
  std::vector<Use> uses_;
  // In `uses_`, of the scratch that is in scope.
  absl::flat_hash_map<std::string_view, size_t> places_;
  int loops_ = 0;
  int count_ = 0;
};

}  // namespace

Script Script::Of(const EntryPoint& entry_point, const v1::Program& program) {
  Script script = {&program, entry_point.dimension_names()};
  if (HasHostSteps(program)) {
    Cutter(script).Cut();
    return script;
  }
  Stage& stage = script.stages.emplace_back(Stage{ListOuterCommands(program.commands())});
  for (const v1::Scratch& scratch : program.scratch()) stage.scratch.push_back({&scratch});
  return script;
}

bool IsHostStep(const v1::Command& command) {
  return command.has_read() || command.has_if_() || command.has_while_();
}

bool HasHostSteps(const v1::Program& program) {
  return std::ranges::any_of(program.commands(), IsHostStep);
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
