#include "server/control/store.h"

#include "tests/support/scratch_directory.h"
#include "tests/support/status_matchers.h"

namespace shunter::control {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using test::Fails;

class StoreTest : public testing::Test {
 protected:
  static void Keep(Store& store, const std::string& id) {
    ASSERT_OK_AND_ASSIGN(const auto upload, store.BeginUpload());
    ASSERT_OK(upload->Append("bytes"));
    ASSERT_OK(store.Keep(*upload, id));
  }

  const test::ScratchDirectory directory_;
  const fs::path state_ = directory_.path / "state";
  const std::string first_ = std::string(64, 'a');
  const std::string second_ = std::string(64, 'b');
};

TEST_F(StoreTest, RecoveryKeepsNamedModulesAndClearsWhatACrashLeft) {
  ASSERT_OK_AND_ASSIGN(Store store, Store::Open(state_));
  Keep(store, first_);
  Keep(store, second_);
  ASSERT_OK(store.SetName("model", first_));
  ASSERT_OK(WriteFileAtomically(state_ / "uploads/cut", "by"));
  ASSERT_OK(WriteFileAtomically(state_ / "names/.partial-1", "aa"));

  ASSERT_OK_AND_ASSIGN(const auto names, store.Recover());
  EXPECT_EQ(names.size(), 1);
  EXPECT_EQ(names.at("model").value(), first_);
  EXPECT_OK(store.OpenModule(first_));
  EXPECT_TRUE(Fails(store.OpenModule(second_), StatusCode::kNotFound));
  EXPECT_TRUE(fs::is_empty(state_ / "uploads"));
  EXPECT_FALSE(fs::exists(state_ / "names/.partial-1"));
}

TEST_F(StoreTest, DamagedNameCostsNoModuleItsFile) {
  ASSERT_OK_AND_ASSIGN(Store store, Store::Open(state_));
  Keep(store, first_);
  ASSERT_OK(store.SetName("model", "../garbage"));
  ASSERT_OK_AND_ASSIGN(const auto names, store.Recover());
  EXPECT_TRUE(Fails(names.at("model"), StatusCode::kDataLoss, "not a module id"));
  EXPECT_OK(store.OpenModule(first_));
}

TEST_F(StoreTest, RefusesADirectoryThatIsInUseNewerOrSomeoneElses) {
  {
    ASSERT_OK_AND_ASSIGN(const Store store, Store::Open(state_));
    EXPECT_EQ(ReadFile(state_ / "format", 100).value(), "shunter-state 1\n");
    EXPECT_TRUE(Fails(Store::Open(state_), StatusCode::kFailedPrecondition, "another daemon"));
  }
  ASSERT_OK(WriteFileAtomically(state_ / "format", "shunter-state 2\n"));
  EXPECT_TRUE(Fails(Store::Open(state_), StatusCode::kFailedPrecondition, "shunter-state 2"));
  fs::remove(state_ / "format");
  EXPECT_TRUE(Fails(Store::Open(state_), StatusCode::kFailedPrecondition, "not a Shunter state"));
}

TEST(ModuleName, IsNeverAPathOrAnId) {
  for (const std::string& name : std::vector<std::string>{"",
                                                          ".",
                                                          "..",
                                                          "a/b",
                                                          "-x",
                                                          "a b",
                                                          "caf\xc3\xa9",
                                                          {"a\0b", 3},
                                                          std::string(129, 'x'),
                                                          std::string(64, 'a')}) {
    EXPECT_TRUE(Fails(CheckModuleName(name), StatusCode::kInvalidArgument)) << Quote(name);
  }
  EXPECT_OK(CheckModuleName("ResNet-50_v1.5"));
  EXPECT_OK(CheckModuleName(std::string(128, 'x')));
}

}  // namespace
}  // namespace shunter::control
