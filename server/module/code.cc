#include "server/module/code.h"

#include <elf.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"

namespace shunter::module {
namespace {

constexpr auto kCpuArchitectures =
    std::to_array({"x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"});

bool IsCudaArchitecture(std::string_view name) {
  if (!name.starts_with("sm_")) return false;
  name.remove_prefix(3);
  if (name.ends_with('a') || name.ends_with('f')) name.remove_suffix(1);
  return (name.size() == 2 || name.size() == 3) && name.front() != '0' &&
         std::ranges::all_of(name, absl::ascii_isdigit);
}

absl::Status CheckAxes(const char* what, const google::protobuf::RepeatedField<uint32_t>& axes,
                       uint32_t limit) {
  if (axes.size() > 3) return Invalid(what, " has ", axes.size(), " axes; the limit is 3");
  uint64_t product = 1;
  for (const uint32_t axis : axes) {
    product *= axis;
    if (product == 0 || product > limit) {
      return Invalid(what, " is [", absl::StrJoin(axes, ","), "]; its product must be from 1 to ",
                     limit);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string_view> Part(std::string_view file, const char* what, uint64_t offset,
                                      uint64_t size) {
  if (size == 0) return std::string_view();
  if (offset > file.size() || size > file.size() - offset) {
    return Invalid("the code is truncated or corrupt: ", what, " takes ", size, " bytes at offset ",
                   offset, " of its ", file.size());
  }
  return file.substr(offset, size);
}

// Copies the entries, since a file may put them at any alignment.
template <typename Entry>
absl::StatusOr<std::vector<Entry>> Table(std::string_view file, const char* what, uint64_t offset,
                                         uint64_t count, uint64_t entry_size = sizeof(Entry)) {
  if (count == 0) return std::vector<Entry>();
  if (entry_size != sizeof(Entry)) {
    return Invalid(what, " has entries of ", entry_size, " bytes, expected ", sizeof(Entry));
  }
  ASSIGN_OR_RETURN(const std::string_view bytes, Part(file, what, offset, count * sizeof(Entry)));
  std::vector<Entry> entries(count);
  std::memcpy(entries.data(), bytes.data(), bytes.size());
  return entries;
}

bool TakesFileSpace(const Elf64_Shdr& section, bool cubin) {
  // A cubin's own section types for global, local, shared and reserved shared memory.
  constexpr std::array<uint32_t, 4> kDeviceMemory = {0x70000007, 0x70000009, 0x7000000a,
                                                     0x70000015};
  return section.sh_type != SHT_NULL && section.sh_type != SHT_NOBITS &&
         !(cubin && std::ranges::count(kDeviceMemory, section.sh_type) != 0);
}

absl::StatusOr<std::string_view> StringAt(std::string_view file,
                                          std::span<const Elf64_Shdr> sections, uint32_t table,
                                          uint32_t offset) {
  if (table < sections.size() && sections[table].sh_type == SHT_STRTAB) {
    ASSIGN_OR_RETURN(const std::string_view strings,
                     Part(file, "a section", sections[table].sh_offset, sections[table].sh_size));
    if (const size_t end = strings.find('\0', offset); end != std::string_view::npos) {
      return strings.substr(offset, end - offset);
    }
  }
  return Invalid("the code is corrupt: section ", table, " has no name at offset ", offset);
}

absl::StatusOr<Elf64_Ehdr> ReadElfHeader(const v1::Code& code, std::string_view file) {
  const bool cubin = code.format() == v1::Code::CUBIN;
  const char* expected = cubin ? "a cubin" : "a shared object";
  if (!file.starts_with(ELFMAG)) {
    return Invalid("the code is not ", expected, ": it starts with ", Quote(file.substr(0, 8)));
  }
  ASSIGN_OR_RETURN(const auto headers, Table<Elf64_Ehdr>(file, "the ELF header", 0, 1));
  const Elf64_Ehdr& header = headers.front();
  if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_ident[EI_DATA] != ELFDATA2LSB) {
    return Invalid("the code is not 64-bit little-endian ELF");
  }
  const int cpu = code.architecture() == "aarch64" ? EM_AARCH64 : EM_X86_64;
  if (const int machine = cubin ? EM_CUDA : cpu; header.e_machine != machine) {
    return Invalid("the code is for ELF machine ", header.e_machine, ", but ", code.architecture(),
                   " is machine ", machine);
  }
  if (!cubin && header.e_type != ET_DYN) {
    return Invalid("the code is not a shared object; link it with -shared");
  }
  return header;
}

absl::StatusOr<std::optional<Symbols>> CheckElf(const v1::Code& code, std::string_view file) {
  const bool cubin = code.format() == v1::Code::CUBIN;
  ASSIGN_OR_RETURN(const Elf64_Ehdr header, ReadElfHeader(code, file));
  ASSIGN_OR_RETURN(const auto segments, Table<Elf64_Phdr>(file, "the segment table", header.e_phoff,
                                                          header.e_phnum, header.e_phentsize));
  for (const Elf64_Phdr& segment : segments) {
    RETURN_IF_ERROR(Part(file, "a segment", segment.p_offset, segment.p_filesz).status());
  }
  ASSIGN_OR_RETURN(const auto sections, Table<Elf64_Shdr>(file, "the section table", header.e_shoff,
                                                          header.e_shnum, header.e_shentsize));
  if (cubin ? sections.empty() : segments.empty()) {
    return Invalid("the code is corrupt: it has nothing to load");
  }
  std::optional<Symbols> exported;
  for (const Elf64_Shdr& section : sections) {
    if (header.e_shstrndx != SHN_UNDEF) {
      RETURN_IF_ERROR(StringAt(file, sections, header.e_shstrndx, section.sh_name).status());
    }
    if (!TakesFileSpace(section, cubin)) continue;
    RETURN_IF_ERROR(Part(file, "a section", section.sh_offset, section.sh_size).status());
    if (section.sh_type != (cubin ? SHT_SYMTAB : SHT_DYNSYM) || exported) continue;
    ASSIGN_OR_RETURN(const auto symbols,
                     Table<Elf64_Sym>(file, "the symbol table", section.sh_offset,
                                      section.sh_size / sizeof(Elf64_Sym), section.sh_entsize));
    exported.emplace();
    for (const Elf64_Sym& symbol : symbols) {
      ASSIGN_OR_RETURN(const auto name, StringAt(file, sections, section.sh_link, symbol.st_name));
      const int type = ELF64_ST_TYPE(symbol.st_info);
      if ((type == STT_FUNC || type == STT_GNU_IFUNC) && symbol.st_shndx != SHN_UNDEF) {
        exported->insert(name);
      }
    }
  }
  return exported;
}

absl::StatusOr<std::optional<Symbols>> CheckPtx(std::string_view text) {
  if (const size_t at = text.find('\0'); at != std::string_view::npos) {
    return Invalid("the code is not PTX text: it has a zero byte at offset ", at);
  }
  constexpr std::string_view kEntry = ".entry";
  Symbols exported;
  for (size_t at = text.find(kEntry); at != std::string_view::npos; at = text.find(kEntry)) {
    text.remove_prefix(at + kEntry.size());
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
    const std::string_view name = text.substr(0, text.find_first_of(" \t\r\n({"));
    exported.insert(name);
    text.remove_prefix(name.size());
  }
  return exported;
}

absl::StatusOr<std::optional<Symbols>> CheckSpirvHeader(std::string_view file) {
  if (!file.starts_with("\x03\x02\x23\x07")) {
    return Invalid("the code is not little-endian SPIR-V: it starts with ",
                   Quote(file.substr(0, 8)));
  }
  if (file.size() % sizeof(uint32_t) != 0) {
    return Invalid("the code is truncated or corrupt: its ", file.size(),
                   " bytes are not a whole number of words");
  }
  if (file.size() > kMaxSpirvBytes) {
    return Invalid("the code has ", file.size(), " bytes; the limit is ", kMaxSpirvBytes);
  }
  return std::nullopt;
}

}  // namespace

std::string_view TargetOf(const v1::Code& code) {
  if (code.format() == v1::Code::SPIRV) return "vulkan";
  return code.format() == v1::Code::ELF ? "cpu" : "cuda";
}

const std::string& SymbolOf(const v1::Kernel& kernel, const v1::Code& code) {
  static const std::string kMain = "main";
  if (!code.symbol().empty()) return code.symbol();
  return code.format() == v1::Code::SPIRV ? kMain : kernel.name();
}

absl::Status CheckArchitecture(v1::Code::Format format, const std::string& architecture) {
  if (format == v1::Code::ELF) {
    if (std::count(kCpuArchitectures.begin(), kCpuArchitectures.end(), architecture) != 0) {
      return absl::OkStatus();
    }
    return Invalid("architecture is ", Quote(architecture), ", expected one of ",
                   absl::StrJoin(kCpuArchitectures, ", "));
  }
  if (format == v1::Code::SPIRV) {
    if (architecture == "vulkan1.2" || architecture == "vulkan1.3") return absl::OkStatus();
    return Invalid("architecture is ", Quote(architecture), ", expected vulkan1.2 or vulkan1.3");
  }
  if (IsCudaArchitecture(architecture)) return absl::OkStatus();
  return Invalid("architecture is ", Quote(architecture), ", expected a name such as sm_90");
}

absl::Status CheckCodeFields(const v1::Code& code) {
  if (code.format() == v1::Code::FORMAT_UNSPECIFIED) {
    return Invalid("format is missing; it is ELF, CUBIN, PTX or SPIRV");
  }
  RETURN_IF_ERROR(CheckArchitecture(code.format(), code.architecture()));
  if (TargetOf(code) != "cuda" &&
      (!code.block().empty() || !code.cluster().empty() || code.shared_bytes() != 0 ||
       code.cooperative() || code.programmatic_launch())) {
    return Invalid(
        "block, shared_bytes, cluster, cooperative and programmatic_launch are for CUDA code only");
  }
  RETURN_IF_ERROR(CheckAxes("block", code.block(), kMaxBlockThreads));
  RETURN_IF_ERROR(CheckAxes("cluster", code.cluster(), kMaxClusterBlocks));
  if (code.shared_bytes() > kMaxSharedBytes) {
    return Invalid("shared_bytes is ", code.shared_bytes(), "; the limit is ", kMaxSharedBytes);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Symbols>> CheckCodeBytes(const v1::Code& code,
                                                      std::span<const std::byte> bytes) {
  if (bytes.empty()) return Invalid("the code is empty");
  const std::string_view file(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (code.format() == v1::Code::SPIRV) return CheckSpirvHeader(file);
  return code.format() == v1::Code::PTX ? CheckPtx(file) : CheckElf(code, file);
}

}  // namespace shunter::module
