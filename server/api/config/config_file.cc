#include "server/api/config/config_file.h"

#include <algorithm>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/status.h"

namespace shunter::api {
namespace {

constexpr int64_t kConfigVersion = 1;
constexpr uint64_t kMaxConfigBytes = 1 << 20;
// This bounds the depth of a dotted key, on which the parser recurses.
constexpr size_t kLongestConfigLine = 8 << 10;
constexpr size_t kLongestSectionName = 63;

// It leaves the value out, which may be a secret.
absl::Status WrongType(const toml::node& value, const std::string& expected) {
  std::ostringstream type;
  type << value.type();
  return absl::InvalidArgumentError("expected " + expected + ", but the value is of type " +
                                    type.str());
}

absl::Status UnknownKey(std::string key, const CLI::App& options) {
  absl::AsciiStrToLower(&key);
  std::ranges::replace(key, '_', '-');
  std::string known;
  for (const CLI::Option* option : options.get_options()) {
    const std::string& name = option->get_lnames().front();
    if (name == key || name + "s" == key) {
      return absl::InvalidArgumentError("there is no such key; did you mean " + name + "?");
    }
    absl::StrAppend(&known, known.empty() ? "" : ", ", name);
  }
  return absl::InvalidArgumentError("there is no such key here; expected one of " + known);
}

// It is safe as a folder's name and as a label's value.
bool IsSectionName(std::string_view name) {
  const auto allowed = [](char one) {
    return absl::ascii_isalnum(one) || one == '-' || one == '_';
  };
  return !name.empty() && name.size() <= kLongestSectionName && std::ranges::all_of(name, allowed);
}

}  // namespace

absl::StatusOr<ConfigFile> ConfigFile::Read(const std::filesystem::path& path) {
  ConfigFile file;
  file.path_ = path;
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxConfigBytes));
  toml::source_index number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    if (line.size() <= kLongestConfigLine) continue;
    return absl::InvalidArgumentError(file.Where(
        {.begin = {number, 1}},
        absl::StrCat("the line has ", line.size(), " bytes; the limit is ", kLongestConfigLine)));
  }
  try {
    file.top_ = toml::parse(text);
  } catch (const toml::parse_error& error) {
    return absl::InvalidArgumentError(file.Where(
        error.source(), "this is not TOML in UTF-8: " + std::string(error.description())));
  }
  const toml::node* version = file.top_.get("version");
  if (version == nullptr) {
    return absl::InvalidArgumentError(file.Where(
        {.begin = {1, 1}},
        absl::StrCat("version: it is missing; start the file with version = ", kConfigVersion)));
  }
  const std::string where = file.Where(version->source(), "version");
  if (!version->is_integer()) return WithContext(WrongType(*version, "an integer"), where);
  if (const int64_t given = version->as_integer()->get(); given != kConfigVersion) {
    return absl::InvalidArgumentError(
        absl::StrCat(where, ": it is ", given, "; this release reads ", kConfigVersion));
  }
  return file;
}

absl::StatusOr<std::vector<ConfigFile::Section>> ConfigFile::Named(const std::string& key) const {
  std::vector<Section> sections;
  const toml::node* all = top_.get(key);
  if (all == nullptr) return sections;
  const std::string expected = "tables such as [" + key + ".NAME]";
  if (!all->is_table()) return WithContext(WrongType(*all, expected), Where(all->source(), key));
  for (const auto& [name, value] : *all->as_table()) {
    const std::string path = key + "." + std::string(name.str());
    const std::string where = Where(name.source(), path);
    if (!value.is_table()) return WithContext(WrongType(value, expected), where);
    if (!IsSectionName(name.str())) {
      return absl::InvalidArgumentError(absl::StrCat(
          where, ": a name has 1 to ", kLongestSectionName, " ASCII letters, digits, - and _"));
    }
    sections.push_back({std::string(name.str()), value.as_table(), path});
  }
  return sections;
}

absl::StatusOr<std::vector<ConfigFile::Section>> ConfigFile::Listed(const std::string& key) const {
  std::vector<Section> sections;
  const toml::node* all = top_.get(key);
  if (all == nullptr) return sections;
  if (!all->is_array_of_tables()) {
    return WithContext(WrongType(*all, "one or more tables, each under [[" + key + "]]"),
                       Where(all->source(), key));
  }
  for (const toml::node& one : *all->as_array()) sections.push_back({"", one.as_table(), key});
  return sections;
}

absl::Status ConfigFile::Apply(const Section& section, CLI::App& options, Origins& origins) const {
  options.set_help_flag();
  const bool top = section.table == &top_;
  for (const auto& [name, value] : *section.table) {
    const std::string key(name.str());
    if (top && (key == "version" || key == "domains" || key == "tenants" || key == "credentials")) {
      continue;
    }
    const std::string where = Where(name.source(), top ? key : section.path + "." + key);
    CLI::Option* option = options.get_option_no_throw("--" + key);
    RETURN_IF_ERROR(
        WithContext(option == nullptr ? UnknownKey(key, options) : Set(value, *option), where));
    origins.in_file[key] = where;
  }
  return absl::OkStatus();
}

absl::Status ConfigFile::Set(const toml::node& value, CLI::Option& option) const {
  std::vector<std::string> texts;
  if (value.is_array() && option.get_expected_max() > 1) {
    for (const toml::node& one : *value.as_array()) {
      ASSIGN_OR_RETURN(texts.emplace_back(), TextOf(one, option));
    }
    if (texts.empty()) return absl::InvalidArgumentError("it is empty; leave the key out instead");
  } else {
    ASSIGN_OR_RETURN(texts.emplace_back(), TextOf(value, option));
  }
  try {
    option.add_result(texts);
    option.run_callback();
  } catch (const CLI::ConversionError&) {
    return absl::InvalidArgumentError("expected a whole number");
  } catch (const CLI::Error& error) {
    const std::string message = error.what();
    const std::string prefix = option.get_name() + ": ";
    return absl::InvalidArgumentError(
        Printable(message.substr(message.starts_with(prefix) ? prefix.size() : 0)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ConfigFile::TextOf(const toml::node& value,
                                               const CLI::Option& option) const {
  if (option.get_expected_min() == 0) {
    if (!value.is_boolean()) return WrongType(value, "true or false");
    return value.as_boolean()->get() ? "true" : "false";
  }
  const std::string type = option.get_type_name();
  const bool number = type == "N" || type == "PERCENT" || type == "SECONDS";
  if (value.is_integer() && (number || type == "SIZE")) {
    return absl::StrCat(value.as_integer()->get());
  }
  if (value.is_floating_point() && type == "SECONDS") {
    return absl::StrCat(value.as_floating_point()->get());
  }
  if (number) return WrongType(value, type == "SECONDS" ? "a number of seconds" : "an integer");
  if (!value.is_string()) {
    return WrongType(value,
                     type == "SIZE" ? "an integer, or a string such as \"8GiB\"" : "a string");
  }
  const std::string& text = value.as_string()->get();
  if (text.empty()) return absl::InvalidArgumentError("it is empty; leave the key out instead");
  if (std::ranges::any_of(text, absl::ascii_iscntrl)) {
    return absl::InvalidArgumentError("it holds a control character");
  }
  if (type != "PATH" && type != "DIR" && type != "FILE") return text;
  if (text.starts_with("~/") || text.starts_with('$')) {
    return absl::InvalidArgumentError("~ and variables are not expanded; give the whole path");
  }
  std::error_code ignored;
  return (std::filesystem::absolute(path_, ignored).parent_path() / text).native();
}

std::string ConfigFile::Where(const Section& section) const {
  return Where(section.table->source(), section.path);
}

std::string ConfigFile::Where(const toml::source_region& source, const std::string& key) const {
  return absl::StrCat(Printable(path_.native()), ":", source.begin.line, ": ", Printable(key));
}

}  // namespace shunter::api
