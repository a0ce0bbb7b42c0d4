#include "server/api/merged_metrics.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace shunter::api {

void MergedMetrics::Add(const std::string& domain, const std::string& page) {
  Family* family = &families_[""];
  for (const absl::string_view line : absl::StrSplit(page, '\n', absl::SkipEmpty())) {
    if (line.front() == '#') {
      // "# HELP NAME ..." or "# TYPE NAME ...".
      const std::vector<std::string> words = absl::StrSplit(line, absl::MaxSplits(' ', 3));
      family = &families_[words.at(2)];
      if (!absl::StrContains(family->comments, line)) {
        absl::StrAppend(&family->comments, line, "\n");
      }
    } else if (domain.empty()) {
      absl::StrAppend(&family->samples, line, "\n");
    } else {
      const size_t end = line.find_first_of("{ ");
      absl::StrAppend(&family->samples, line.substr(0, end), "{domain=\"", domain,
                      line[end] == '{' ? "\"," : "\"} ", line.substr(end + 1), "\n");
    }
  }
}

std::string MergedMetrics::Render() const {
  std::string page;
  for (const auto& [name, family] : families_) {
    absl::StrAppend(&page, family.comments, family.samples);
  }
  return page;
}

}  // namespace shunter::api
