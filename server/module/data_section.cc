#include "server/module/data_section.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/code.h"
#include "server/module/container.h"
#include "server/module/invalid.h"

namespace shunter::module {
namespace {

absl::Status CheckData(const v1::Data& data, uint64_t section_size) {
  if (!data.file().empty()) {
    return Invalid("data names the file ", Quote(data.file()), ", which only a text manifest may");
  }
  if (data.offset() % kDataAlignment != 0) {
    return Invalid("data offset ", data.offset(), " is not a multiple of ", kDataAlignment);
  }
  if (data.offset() > section_size || data.size() > section_size - data.offset()) {
    return Invalid(data.size(), " bytes at offset ", data.offset(),
                   " do not fit in the data section's ", section_size);
  }
  return absl::OkStatus();
}

absl::Status NoSuchSymbol(const std::string& symbol, const v1::Code& code,
                          const Symbols& exported) {
  std::vector<std::string> names;
  for (const std::string_view name : exported) names.push_back(Quote(name));
  std::ranges::sort(names);
  if (constexpr size_t kShown = 8; names.size() > kShown) {
    names.resize(kShown);
    names.emplace_back("and more");
  }
  return Invalid("the code has no function ", Quote(symbol), "; it has ",
                 names.empty() ? "none" : absl::StrJoin(names, ", "),
                 TargetOf(code) == "cuda" ? " (a CUDA C++ kernel needs extern \"C\")" : "");
}

}  // namespace

absl::Status VerifyData(const v1::Manifest& manifest, std::span<const std::byte> data_section) {
  for (const v1::Weight& weight : manifest.weights()) {
    RETURN_IF_ERROR(WithContext(CheckData(weight.data(), data_section.size()),
                                "weight " + Quote(weight.name())));
  }
  // Many kernels may share one file, which is read once.
  std::map<std::tuple<uint64_t, uint64_t, int, std::string>, std::optional<Symbols>> files;
  const auto check = [&](const v1::Kernel& kernel, const v1::Code& code) -> absl::Status {
    const v1::Data& data = code.data();
    RETURN_IF_ERROR(CheckData(data, data_section.size()));
    const auto [file, added] =
        files.try_emplace({data.offset(), data.size(), code.format(), code.architecture()});
    std::optional<Symbols>& exported = file->second;
    if (added) {
      ASSIGN_OR_RETURN(exported,
                       CheckCodeBytes(code, data_section.subspan(data.offset(), data.size())));
    }
    const std::string& symbol = SymbolOf(kernel, code);
    if (exported && !exported->contains(symbol)) return NoSuchSymbol(symbol, code, *exported);
    return absl::OkStatus();
  };
  for (const v1::Kernel& kernel : manifest.kernels()) {
    for (const v1::Code& code : kernel.code()) {
      RETURN_IF_ERROR(WithContext(check(kernel, code), absl::StrCat("kernel ", Quote(kernel.name()),
                                                                    " for ", code.architecture())));
    }
  }
  return absl::OkStatus();
}

}  // namespace shunter::module
