#include "backends/cuda/choice_cache.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// The number rises when candidates are added or change their meaning.
constexpr absl::string_view kHeader = "shunter cuda algorithms 1\n";
constexpr uint64_t kLargestFile = uint64_t{64} << 20;

// FNV-1a.
uint64_t Hash(absl::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

}  // namespace

ChoiceCache::ChoiceCache(const std::filesystem::path& directory, const std::string& card) {
  if (directory.empty()) return;
  std::string name = card;
  std::ranges::replace_if(name, [](char letter) { return !absl::ascii_isalnum(letter); }, '-');
  path_ = directory / ("cuda-algorithms-" + name + ".txt");
}

std::optional<ChoiceCache::Choice> ChoiceCache::Find(const std::string& key) const {
  const auto found = choices_.find(key);
  if (found == choices_.end()) return std::nullopt;
  return found->second;
}

void ChoiceCache::Insert(const std::string& key, Choice choice) {
  if (choices_.size() >= kMostChoices && !choices_.contains(key)) {
    choices_.erase(std::next(choices_.begin(), Hash(key) % choices_.size()));
  }
  choices_[key] = std::move(choice);
  changed_ = true;
}

void ChoiceCache::Load() {
  if (path_.empty()) return;
  const std::string contents = ReadFile(path_, kLargestFile).value_or("");
  absl::string_view lines = contents;
  if (!absl::ConsumePrefix(&lines, kHeader)) return;
  for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, '\t');
    Choice choice;
    if (choices_.size() >= kMostChoices || fields.size() != 4 ||
        fields[0] != absl::StrCat(Hash(line.substr(fields[0].size() + 1))) ||
        !absl::SimpleAtod(fields[2], &choice.microseconds)) {
      continue;
    }
    choice.name = std::string(fields[3]);
    choices_.emplace(fields[1], std::move(choice));
  }
}

absl::Status ChoiceCache::Save() {
  if (!std::exchange(changed_, false) || path_.empty()) return absl::OkStatus();
  Load();
  std::string contents(kHeader);
  for (const auto& [key, choice] : choices_) {
    const std::string entry = absl::StrCat(key, "\t", choice.microseconds, "\t", choice.name);
    absl::StrAppend(&contents, Hash(entry), "\t", entry, "\n");
  }
  std::error_code error;
  std::filesystem::create_directories(path_.parent_path(), error);
  return WriteFileAtomically(path_, contents);
}

}  // namespace shunter::cuda
