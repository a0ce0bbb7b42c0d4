#include "backends/cuda/kernel_forms.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace shunter::cuda {
namespace {

using Format = hal::KernelCode::Format;
using Rank = std::tuple<bool, int, bool>;

std::optional<Rank> RankOf(const hal::KernelCode& code, int architecture) {
  absl::string_view text = code.architecture;
  if (code.format == Format::kElf || !absl::ConsumePrefix(&text, "sm_")) return std::nullopt;
  const bool exact = absl::ConsumeSuffix(&text, "a");
  const bool family = !exact && absl::ConsumeSuffix(&text, "f");
  const bool cubin = code.format == Format::kCubin;
  int number = 0;
  if (!absl::SimpleAtoi(text, &number) || number > architecture) return std::nullopt;
  if (exact && number != architecture) return std::nullopt;
  if ((cubin || family) && number / 10 != architecture / 10) return std::nullopt;
  return Rank(cubin, number, exact || family);
}

}  // namespace

std::vector<const hal::KernelCode*> RankForms(const hal::KernelSource& source, int architecture) {
  std::vector<const hal::KernelCode*> forms;
  for (const hal::KernelCode& code : source.code) {
    if (RankOf(code, architecture)) forms.push_back(&code);
  }
  std::stable_sort(forms.begin(), forms.end(), [&](const auto* left, const auto* right) {
    return RankOf(*left, architecture) > RankOf(*right, architecture);
  });
  return forms;
}

absl::Status CheckCubin(std::span<const std::byte> bytes) {
  Elf64_Ehdr header = {};
  if (bytes.size() >= sizeof(header)) std::memcpy(&header, bytes.data(), sizeof(header));
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_CUDA) {
    return absl::InvalidArgumentError("the code is not a cubin");
  }
  const auto within = [&](uint64_t offset, uint64_t size) {
    return offset <= bytes.size() && size <= bytes.size() - offset;
  };
  bool whole = header.e_shentsize == sizeof(Elf64_Shdr) &&
               within(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr)) &&
               within(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr));
  for (size_t index = 0; whole && index < header.e_shnum; ++index) {
    Elf64_Shdr section;
    std::memcpy(&section, &bytes[header.e_shoff + index * sizeof(section)], sizeof(section));
    // Some of NVIDIA's own section types describe memory and take no room in the file.
    whole = section.sh_type == SHT_NOBITS || section.sh_type >= SHT_LOPROC ||
            within(section.sh_offset, section.sh_size);
  }
  if (whole) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the cubin's sections reach past its ", bytes.size(), " bytes"));
}

}  // namespace shunter::cuda
