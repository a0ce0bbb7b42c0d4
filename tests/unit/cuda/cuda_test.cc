#include <elf.h>

#include <bitset>
#include <fstream>
#include <random>

#include "backends/cuda/branches.h"
#include "backends/cuda/choice_cache.h"
#include "backends/cuda/cubin_cache.h"
#include "backends/cuda/kernel_forms.h"
#include "base/file.h"
#include "tests/support/scratch_directory.h"
#include "tests/support/status_matchers.h"

namespace shunter::cuda {
namespace {

using test::Fails;
using Format = hal::KernelCode::Format;

TEST(Branches, KeepEveryDependencyAndNeverOverlapWithinOne) {
  constexpr uint32_t kTasks = 40;
  std::mt19937 random(1);
  int forks = 0;
  for (int round = 0; round < 200; ++round) {
    std::vector<Task> tasks(kTasks);
    for (uint32_t index = 1; index < kTasks; ++index) {
      tasks[index].microseconds = random() % 20;
      for (uint32_t count = random() % 3; count > 0; --count) {
        tasks[index].after.push_back(random() % index);
      }
    }
    const uint32_t most = 1 + round % kMostBranches;
    const std::vector<Placement> placements = PlaceOnBranches(tasks, most);
    std::vector<std::bitset<kTasks>> follows(kTasks);
    for (uint32_t index = 0; index < kTasks; ++index) {
      ASSERT_LT(placements[index].branch, most);
      forks += placements[index].branch > 0;
      for (uint32_t earlier : placements[index].after) {
        ASSERT_LT(earlier, index);
        (follows[index] |= follows[earlier]).set(earlier);
      }
      for (uint32_t earlier : tasks[index].after) ASSERT_TRUE(follows[index][earlier]);
      for (uint32_t earlier = 0; earlier < index; ++earlier) {
        ASSERT_TRUE(follows[index][earlier] ||
                    placements[earlier].branch != placements[index].branch);
      }
    }
  }
  EXPECT_GT(forks, 0);
}

TEST(Branches, AForkThatSavesLittleStaysALine) {
  const std::vector<Task> tasks = {{{}, 2}, {{}, 2}, {{0, 1}, 2}};
  for (const Placement& placement : PlaceOnBranches(tasks, kMostBranches)) {
    EXPECT_EQ(placement.branch, 0);
  }
}

TEST(KernelForms, CubinsComeFirstAndOnlyFormsThatRunAreGiven) {
  const hal::KernelSource source = {"k",
                                    {{Format::kPtx, "sm_80"},
                                     {Format::kCubin, "sm_80"},
                                     {Format::kPtx, "sm_90a"},
                                     {Format::kCubin, "sm_90"},
                                     {Format::kCubin, "sm_90a"},
                                     {Format::kElf, "x86-64"}}};
  const auto ranked = [&](int architecture) {
    std::vector<ptrdiff_t> places;
    for (const auto* code : RankForms(source, architecture)) {
      places.push_back(code - source.code.data());
    }
    return places;
  };
  EXPECT_EQ(ranked(90), (std::vector<ptrdiff_t>{4, 3, 2, 0}));
  EXPECT_EQ(ranked(86), (std::vector<ptrdiff_t>{1, 0}));
  EXPECT_EQ(ranked(100), (std::vector<ptrdiff_t>{0}));
  EXPECT_TRUE(ranked(75).empty());
}

TEST(KernelForms, ACubinCutShortIsRefused) {
  struct {
    Elf64_Ehdr header = {.e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3},
                         .e_machine = EM_CUDA,
                         .e_shoff = sizeof(Elf64_Ehdr),
                         .e_shentsize = sizeof(Elf64_Shdr),
                         .e_shnum = 1};
    Elf64_Shdr section = {.sh_type = SHT_PROGBITS, .sh_offset = 128, .sh_size = 8};
    uint64_t code = 0;
  } const cubin;
  const auto bytes = std::as_bytes(std::span(&cubin, 1));
  EXPECT_OK(CheckCubin(bytes));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_TRUE(Fails(CheckCubin(bytes.first(size)), absl::StatusCode::kInvalidArgument, "cubin"));
  }
}

TEST(CubinCache, GivesBackOnlyWhatTheSameRecipeMadeAndOnlyIfItIsWhole) {
  const test::ScratchDirectory directory;
  const std::string cubin("a\n\0b", 4);
  ASSERT_OK(CubinCache(directory.path).Keep("recipe", cubin));
  const CubinCache cache(directory.path);
  EXPECT_EQ(cache.Find("recipe"), cubin);
  EXPECT_FALSE(cache.Find("another"));
  const auto file = std::filesystem::directory_iterator(directory.path)->path();
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  EXPECT_FALSE(cache.Find("recipe"));
}

TEST(ChoiceCache, WorkersShareChoicesAndDamagedLinesAreIgnored) {
  const test::ScratchDirectory directory;
  for (const char* key : {"first", "second"}) {
    ChoiceCache cache(directory.path, "a/card");
    cache.Insert(key, {std::string(key) + "-choice", 2.5});
    ASSERT_OK(cache.Save());
  }
  const auto file = std::filesystem::directory_iterator(directory.path)->path();
  ASSERT_OK_AND_ASSIGN(std::string text, ReadFile(file, 1 << 20));
  text[text.find("second-choice")] = 'x';
  std::ofstream(file) << text;

  ChoiceCache cache(directory.path, "a/card");
  cache.Load();
  ASSERT_TRUE(cache.Find("first"));
  EXPECT_EQ(cache.Find("first")->name, "first-choice");
  EXPECT_EQ(cache.Find("first")->microseconds, 2.5);
  EXPECT_FALSE(cache.Find("second"));
  ChoiceCache other(directory.path, "another card");
  other.Load();
  EXPECT_FALSE(other.Find("first"));
}

}  // namespace
}  // namespace shunter::cuda
