#include <elf.h>
#include <unistd.h>

#include <random>

#include "absl/strings/escaping.h"
#include "server/module/dependencies.h"
#include "tests/support/manifests.h"

namespace shunter::module {
namespace {

using testing::ElementsAre;

// These bytes were put together without the writer. They are a promise: never change them.
TEST(ModuleFile, VersionOneOpensForEver) {
  const std::string checksum = "746a5ebc21b82b15b7f8bf08b037425abc4dd8641c9007038c64ffedc2dd983c";
  std::string file = absl::HexStringToBytes(
      "895348554e540d0a01000000000000005d000000000000000810000000000000" + checksum +
      "0a0566697273741a070a0177120210082a4b0a07666f727761726412070a016e100118031a080a01"
      "78100c1a016e22080a017910071a016e2a230a036370750a046375646122161a140a0d0a01771201"
      "321a056e202a203212030a0179");
  file.resize(4096);
  file += "abcdefgh";
  ASSERT_OK_AND_ASSIGN(const auto module, OpenBytes(file));
  EXPECT_EQ(module->id(), checksum);
  EXPECT_EQ(module->manifest().name(), "first");
  EXPECT_THAT(module->targets(), ElementsAre("cpu", "cuda"));
  EXPECT_EQ(TextOf(module->BytesOf(module->manifest().weights(0).data())), "abcdefgh");
  ASSERT_OK_AND_ASSIGN(const hal::Plan plan, PlanAt(*module, {3}, {"cpu"}));
  const auto& copy = std::get<hal::Copy>(plan.commands.at(0).operation);
  EXPECT_EQ(copy.from.space, hal::Range::Space::kWeight);
  EXPECT_EQ(copy.from.offset, 2);
  EXPECT_EQ(copy.to.size, 6);
}

TEST(ModuleFile, EveryTruncationIsRefused) {
  const std::string file = BuildBytes(EveryCommand());
  const UniqueFd fd = FileHolding(file);
  for (auto size = static_cast<off_t>(file.size()) - 1; size >= 0; --size) {
    ASSERT_EQ(ftruncate(fd.get(), size), 0);
    ASSERT_TRUE(Refused(Module::Open(fd.get(), Module::Checksum::kTrust),
                        size == 0 ? "empty" : "truncated"))
        << size;
  }
  EXPECT_TRUE(Refused(OpenBytes(file + "x"), "corrupt"));
}

TEST(ModuleFile, EveryFlippedByteIsRefused) {
  std::string file = BuildBytes(EveryCommand());
  for (size_t i = 0; i < file.size(); ++i) {
    const auto bit = static_cast<char>(1 << i % 8);
    file[i] ^= bit;
    ASSERT_TRUE(Refused(OpenBytes(file), i >= 32 ? "checksum" : "")) << i;
    file[i] ^= bit;
  }
  EXPECT_OK(OpenBytes(file));
}

TEST(ModuleFile, OtherFilesAndVersionsAreNamed) {
  EXPECT_TRUE(Refused(OpenBytes("name: \"m\""), "not a module"));
  std::string file = BuildBytes(EveryCommand());
  file[8] = 2;
  EXPECT_TRUE(Refused(OpenBytes(file), "format version 2; this release reads version 1"));
}

TEST(ModuleFile, MutatedManifestsAreRefusedOrPlanWithinTheirBuffers) {
  const std::string original = BuildBytes(EveryCommand());
  ASSERT_OK_AND_ASSIGN(const auto intact, OpenBytes(original));
  std::mt19937 random(2);
  int planned = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string manifest = intact->manifest().SerializeAsString();
    char& victim = manifest[random() % manifest.size()];
    victim = round % 2 == 0 ? static_cast<char>(random()) : "0123456789nstwxy"[random() % 16];
    const Opened module = OpenBytes(Seal(manifest, original.substr(4096)));
    if (!module.ok()) {
      ASSERT_TRUE(Refused(module));
      continue;
    }
    absl::StatusOr<hal::Plan> plan = PlanAt(**module, {5});
    if (!plan.ok()) continue;
    ++planned;
    for (hal::Command& command : plan->commands) {
      for (const auto& [range, written] : AccessesOf(command)) {
        uint64_t size = plan->scratch_size;
        if (range->space == hal::Range::Space::kBinding)
          size = plan->bindings.at(range->index).size;
        if (range->space == hal::Range::Space::kWeight)
          size = (*module)->manifest().weights(0).data().size();
        ASSERT_LE(range->offset + range->size, size);
        ASSERT_TRUE(!written || range->space == hal::Range::Space::kScratch || range->index == 1);
      }
    }
  }
  EXPECT_GT(planned, 20);
}

TEST(ModuleFile, UnknownFieldsValuesAndStrayDataAreRefused) {
  const std::string original = BuildBytes(EveryCommand());
  ASSERT_OK_AND_ASSIGN(const auto intact, OpenBytes(original));
  const auto changed = [&](void (*change)(v1::Manifest&)) {
    v1::Manifest manifest = intact->manifest();
    change(manifest);
    return OpenBytes(Seal(manifest.SerializeAsString(), original.substr(4096)));
  };
  EXPECT_TRUE(Refused(changed([](v1::Manifest& m) {
                        auto* code = m.mutable_kernels(0)->mutable_code(0);
                        code->GetReflection()->MutableUnknownFields(code)->AddVarint(99, 1);
                      }),
                      "Code has field 99"));
  EXPECT_TRUE(Refused(changed([](v1::Manifest& m) {
                        auto* input = m.mutable_entry_points(0)->mutable_inputs(0);
                        input->GetReflection()->SetEnumValue(
                            input, input->GetDescriptor()->FindFieldByName("type"), 77);
                      }),
                      "Parameter has type 77"));
  EXPECT_TRUE(Refused(
      changed([](v1::Manifest& m) { m.mutable_weights(0)->mutable_data()->set_size(UINT64_MAX); }),
      "do not fit"));
  EXPECT_TRUE(
      Refused(changed([](v1::Manifest& m) { m.mutable_weights(0)->mutable_data()->set_offset(8); }),
              "not a multiple of 256"));
  EXPECT_TRUE(
      Refused(changed([](v1::Manifest& m) { m.mutable_weights(0)->mutable_data()->set_file("w"); }),
              "only a text manifest"));
}

TEST(ModuleFile, WeightsPastFourGibibytesAreMapped) {
  constexpr uint64_t kSize = (uint64_t{5} << 30) + 4;
  v1::Manifest manifest = ParseManifest(R"(name: "m" weights { name: "w" }
    entry_points { name: "e" outputs { name: "y" type: U8 shape: "4" } programs { targets: "cpu"
      commands { copy { from { buffer: "w" offset: "5368709120" } to { buffer: "y" } } } } })");
  manifest.mutable_weights(0)->mutable_data()->set_size(kSize);
  const UniqueFd fd = FileHolding(Seal(manifest.SerializeAsString(), ""));
  const uint64_t file_size = 4096 + kSize;
  ASSERT_EQ(pwrite(fd.get(), "tail", 4, file_size - 4), 4);
  ASSERT_EQ(pwrite(fd.get(), &file_size, 8, offsetof(Header, file_size)), 8);

  ASSERT_OK_AND_ASSIGN(const auto module, Module::Open(fd.get(), Module::Checksum::kTrust));
  ASSERT_OK_AND_ASSIGN(const Needs needs, ListNeeds(*module, {.target = "cpu"}));
  ASSERT_OK_AND_ASSIGN(const hal::Plan plan, PlanAt(*module, {}, {"cpu"}));
  const hal::Range from = std::get<hal::Copy>(plan.commands.at(0).operation).from;
  EXPECT_EQ(TextOf(needs.weights.at(0)->subspan(from.offset, from.size)), "tail");
}

TEST(Writer, StoresEqualContentsOnceAndIsDeterministic) {
  const std::string text = R"(weights { name: "same" data { file: "same.bin" } }
                              weights { name: "other" data { file: "other.bin" } }
                              weights { name: "none" data { file: "none.bin" } })" +
                           EveryCommand();
  const std::string same(4096, 'w');
  const std::string other = std::string(3 << 20, '\0') + "!";
  Files files = StandardFiles();
  files.insert({{"same.bin", BytesOf(same)}, {"other.bin", BytesOf(other)}, {"none.bin", {}}});
  ASSERT_OK_AND_ASSIGN(const auto module, OpenBytes(BuildBytes(text, files)));
  const auto& weights = module->manifest().weights();
  EXPECT_EQ(weights[0].data().offset(), weights[3].data().offset());
  EXPECT_TRUE(TextOf(module->BytesOf(weights[0].data())) == same);
  EXPECT_TRUE(TextOf(module->BytesOf(weights[1].data())) == other);
  EXPECT_TRUE(module->BytesOf(weights[2].data()).empty());
  EXPECT_EQ(Build(text, files).value()->id(), module->id());
  EXPECT_TRUE(Refused(Build(text), "no bytes for the file \"same.bin\""));
}

Opened BuildWithCode(std::string_view bytes, const std::string& fields = "") {
#if defined(__aarch64__)
  const std::string host = "format: ELF architecture: 'aarch64'";
#else
  const std::string host = "format: ELF architecture: 'x86-64'";
#endif
  Files files = StandardFiles();
  files["code"] = BytesOf(bytes);
  return Build("kernels { name: 'present' code { data { file: 'code' } " +
                   (fields.empty() ? host : fields) + "}}" + EveryCommand(),
               files);
}

TEST(Code, TruncatedSharedObjectsAreRefused) {
  ASSERT_OK_AND_ASSIGN(const std::string library, ReadFile(KERNEL_LIBRARY, 1 << 24));
  EXPECT_OK(BuildWithCode(library));
  for (size_t size = 4; size < library.size(); size += library.size() / 40) {
    EXPECT_TRUE(Refused(BuildWithCode(library.substr(0, size)), "truncated")) << size;
  }
}

TEST(Code, SectionsMustLieWithinTheCode) {
  ASSERT_OK_AND_ASSIGN(const std::string library, ReadFile(KERNEL_LIBRARY, 1 << 24));
  Elf64_Ehdr header;
  std::memcpy(&header, library.data(), sizeof header);
  const size_t names = header.e_shoff + header.e_shstrndx * sizeof(Elf64_Shdr);
  for (const size_t field :
       {offsetof(Elf64_Ehdr, e_phoff), offsetof(Elf64_Ehdr, e_shoff),
        header.e_phoff + offsetof(Elf64_Phdr, p_filesz), names + offsetof(Elf64_Shdr, sh_name),
        names + offsetof(Elf64_Shdr, sh_offset), names + offsetof(Elf64_Shdr, sh_size)}) {
    EXPECT_TRUE(
        Refused(BuildWithCode(std::string(library).replace(field, 8, 8, '\xff')), "corrupt"))
        << field;
  }
}

TEST(Code, FormatAndSymbolMustMatch) {
  ASSERT_OK_AND_ASSIGN(const std::string library, ReadFile(KERNEL_LIBRARY, 1 << 24));
  const std::string ptx = "format: PTX architecture: 'sm_90a'";
  EXPECT_TRUE(Refused(BuildWithCode("int main;"), "not a shared object"));
  EXPECT_TRUE(Refused(BuildWithCode(""), "empty"));
  EXPECT_TRUE(Refused(BuildWithCode(library, "format: CUBIN architecture: 'sm_90'"),
                      "sm_90 is machine 190"));
  EXPECT_TRUE(Refused(BuildWithCode(library, ptx), "zero byte"));
  EXPECT_TRUE(Refused(BuildWithCode(".entry presently(", ptx),
                      "no function \"present\"; it has \"presently\""));
}

}  // namespace
}  // namespace shunter::module
