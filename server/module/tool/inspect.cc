#include "server/module/tool/inspect.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "nlohmann/json.hpp"
#include "server/module/code.h"
#include "server/module/container.h"
#include "server/module/functions.h"
#include "server/module/operands.h"

namespace shunter::module {
namespace {

using Json = nlohmann::ordered_json;
using Parameters = google::protobuf::RepeatedPtrField<shunter::v1::Parameter>;

const char* TypeOf(const shunter::v1::Parameter& parameter) {
  return NameOf(static_cast<DataType>(parameter.type()));
}

std::string FormatOf(const v1::Code& code) {
  return absl::AsciiStrToLower(v1::Code::Format_Name(code.format()));
}

// By operation.
std::map<std::string, int> CountCommands(const v1::Program& program) {
  std::map<std::string, int> counts;
  for (const auto& [command, number] : ListCommands(program)) {
    ++counts[v1::Command::descriptor()->FindFieldByNumber(command->operation_case())->name()];
  }
  return counts;
}

// Weights with equal contents share their bytes.
uint64_t StoredWeightBytes(const v1::Manifest& manifest) {
  std::set<std::pair<uint64_t, uint64_t>> seen;
  uint64_t total = 0;
  for (const v1::Weight& weight : manifest.weights()) {
    if (seen.emplace(weight.data().offset(), weight.data().size()).second)
      total += weight.data().size();
  }
  return total;
}

// The manifest has been verified, so nothing here fails.
Functions FunctionsOf(const v1::Manifest& manifest) {
  Functions functions;
  for (const v1::EntryPoint& each : manifest.functions()) functions.Add(each).IgnoreError();
  return functions;
}

std::vector<v1::Hook> HooksToShow(const v1::Manifest& manifest, const Functions& functions,
                                  const v1::EntryPoint& entry_point) {
  return SummariseHooks(manifest, *functions.HooksOf(entry_point), entry_point);
}

std::string Describe(const v1::EntryPoint& entry_point, const std::vector<v1::Hook>& hooks) {
  std::string text = absl::StrCat("\nentry point ", entry_point.name(), "\n");
  const auto line = [&](const char* key, const std::string& value) {
    absl::StrAppendFormat(&text, "  %-10s %s\n", key, value);
  };
  const auto list = [&](const char* key, const Parameters& parameters) {
    for (const auto& parameter : parameters) {
      line(key, absl::StrCat(parameter.name(), ": ", TypeOf(parameter), "[",
                             absl::StrJoin(parameter.shape(), ","), "]",
                             parameter.state() ? ", state" : "",
                             parameter.length().empty() ? "" : ", length ", parameter.length()));
    }
  };
  for (const auto& dimension : entry_point.dimensions()) {
    line("dimension",
         absl::StrCat(dimension.name(), ": ", dimension.min(), " to ", dimension.max()));
  }
  list("input", entry_point.inputs());
  list("output", entry_point.outputs());
  for (const v1::Hook& hook : hooks) line("hook", hook.name() + ": " + DescribeTensors(hook));
  if (entry_point.has_onnx()) line("program", "cpu: ONNX Runtime");
  for (const v1::Program& program : entry_point.programs()) {
    line("program",
         absl::StrCat(
             absl::StrJoin(program.targets(), ", "), program.when().empty() ? "" : " when ",
             program.when(), ": ",
             absl::StrJoin(CountCommands(program), ", ", [](std::string* out, const auto& count) {
               absl::StrAppend(out, count.second, " ", count.first);
             })));
  }
  return text;
}

Json ToJson(const google::protobuf::RepeatedPtrField<std::string>& texts) {
  return std::vector<std::string>(texts.begin(), texts.end());
}

Json ToJson(const Parameters& parameters) {
  Json list = Json::array();
  for (const auto& parameter : parameters) {
    list.push_back({{"name", parameter.name()},
                    {"type", TypeOf(parameter)},
                    {"shape", ToJson(parameter.shape())},
                    {"alignment", AlignmentOf(parameter)}});
    if (parameter.state()) list.back()["state"] = true;
    if (!parameter.length().empty()) list.back()["length"] = parameter.length();
  }
  return list;
}

Json ToJson(const google::protobuf::RepeatedPtrField<v1::View>& views) {
  Json list = Json::array();
  for (const v1::View& view : views) {
    Json shape = ToJson(view.shape());
    std::replace(shape.begin(), shape.end(), Json(kOpenExtent), Json());
    list.push_back({{"type", NameOf(static_cast<DataType>(view.type()))}, {"shape", shape}});
  }
  return list;
}

Json ToJson(const std::vector<v1::Hook>& hooks) {
  Json list = Json::array();
  for (const v1::Hook& hook : hooks) {
    list.push_back(
        {{"name", hook.name()}, {"read", ToJson(hook.read())}, {"write", ToJson(hook.write())}});
  }
  return list;
}

Json ToJson(const v1::EntryPoint& entry_point, const std::vector<v1::Hook>& hooks) {
  Json dimensions = Json::array();
  for (const auto& dimension : entry_point.dimensions()) {
    dimensions.push_back(
        {{"name", dimension.name()}, {"min", dimension.min()}, {"max", dimension.max()}});
  }
  Json programs = Json::array();
  for (const v1::Program& program : entry_point.programs()) {
    programs.push_back({{"targets", ToJson(program.targets())},
                        {"when", program.when()},
                        {"commands", CountCommands(program)}});
  }
  return {{"name", entry_point.name()},
          {"dimensions", dimensions},
          {"inputs", ToJson(entry_point.inputs())},
          {"outputs", ToJson(entry_point.outputs())},
          {"hooks", ToJson(hooks)},
          {"programs", programs},
          {"onnx", entry_point.has_onnx()}};
}

}  // namespace

std::string DescribeAsText(const Module& module) {
  const v1::Manifest& manifest = module.manifest();
  std::set<std::string> forms;
  for (const v1::Kernel& kernel : manifest.kernels()) {
    for (const v1::Code& code : kernel.code())
      forms.insert(FormatOf(code) + " " + code.architecture());
  }
  std::string text;
  const auto line = [&](const char* key, const std::string& value) {
    if (!value.empty()) absl::StrAppendFormat(&text, "%-12s %s\n", key, value);
  };
  line("module", manifest.name());
  line("id", module.id());
  line("producer", manifest.producer());
  line("size", FormatBytes(module.size()));
  line("targets", absl::StrJoin(module.targets(), ", "));
  line("weights",
       absl::StrCat(manifest.weights_size(), " (", FormatBytes(StoredWeightBytes(manifest)), ")"));
  line("kernels", absl::StrCat(manifest.kernels_size(),
                               forms.empty() ? "" : " (" + absl::StrJoin(forms, ", ") + ")"));
  if (!manifest.functions().empty()) line("functions", absl::StrCat(manifest.functions_size()));
  const Functions functions = FunctionsOf(manifest);
  for (const v1::EntryPoint& entry_point : manifest.entry_points()) {
    text += Describe(entry_point, HooksToShow(manifest, functions, entry_point));
  }
  return text;
}

std::string DescribeAsJson(const Module& module) {
  const v1::Manifest& manifest = module.manifest();
  Json weights = Json::array();
  for (const v1::Weight& weight : manifest.weights()) {
    weights.push_back({{"name", weight.name()}, {"size", weight.data().size()}});
  }
  Json kernels = Json::array();
  for (const v1::Kernel& kernel : manifest.kernels()) {
    Json forms = Json::array();
    for (const v1::Code& code : kernel.code()) {
      forms.push_back({{"format", FormatOf(code)},
                       {"architecture", code.architecture()},
                       {"symbol", SymbolOf(kernel, code)},
                       {"size", code.data().size()}});
    }
    kernels.push_back({{"name", kernel.name()}, {"code", forms}});
  }
  Json entry_points = Json::array();
  const Functions functions = FunctionsOf(manifest);
  for (const v1::EntryPoint& entry_point : manifest.entry_points()) {
    entry_points.push_back(ToJson(entry_point, HooksToShow(manifest, functions, entry_point)));
  }
  const Json description = {{"name", manifest.name()},
                            {"id", module.id()},
                            {"format_version", kFormatVersion},
                            {"producer", manifest.producer()},
                            {"size", module.size()},
                            {"targets", module.targets()},
                            {"entry_points", entry_points},
                            {"weights", weights},
                            {"kernels", kernels}};
  return description.dump(2) + "\n";
}

}  // namespace shunter::module
