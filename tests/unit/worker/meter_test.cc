#include "server/worker/meter.h"

#include <gtest/gtest.h>

#include "proto/ipc/tally.h"

namespace shunter::worker {
namespace {

class MeterTest : public testing::Test {
 protected:
  static Time At(int nanoseconds) { return Time() + std::chrono::hours(1) + Duration(nanoseconds); }

  void Finish(const Meter::Mark& mark, int now) {
    meter_.Finish(mark, absl::StatusCode::kOk, At(0), At(0), At(now));
  }

  const ipc::Tally tally_ = *ipc::Tally::Open(ipc::Tally::CreateMemory(2)->get(), 2);
  Meter meter_{&tally_};
};

TEST_F(MeterTest, OverlappingWorkSharesTheBusyTime) {
  Meter::Mark first;
  Meter::Mark second;
  meter_.Arrive(first, 0, 0);
  meter_.Arrive(second, 1, 0);
  meter_.Start(first, At(100));
  meter_.SetBusy(true, At(100));
  meter_.Start(second, At(200));
  EXPECT_EQ(tally_.device().busy.Read(At(250)), Duration(150));
  Finish(first, 300);
  Finish(second, 600);
  meter_.SetBusy(false, At(600));
  EXPECT_EQ(tally_.device().busy.Read(At(9000)), Duration(500));
  EXPECT_EQ(tally_.tenants()[0].device_time.get(), 150);
  EXPECT_EQ(tally_.tenants()[1].device_time.get(), 350);
}

TEST_F(MeterTest, StagesAddUpAndABoundIsInItsOwnBucket) {
  Meter::Mark mark;
  meter_.Arrive(mark, 0, 0);
  meter_.Start(mark, At(10'001));
  meter_.Finish(mark, absl::StatusCode::kOk, At(0), At(5'000), At(10'008));
  const ipc::TenantTally& tenant = tally_.tenants()[0];
  EXPECT_EQ(tenant.wait.buckets[0].get(), 1);
  EXPECT_EQ(tenant.queue.buckets[1].get(), 1);
  EXPECT_EQ(tenant.wait.sum.get() + tenant.queue.sum.get() + tenant.execute.sum.get(), 10'008);
}

TEST_F(MeterTest, CallThatOutlastsItsModuleIsNotCountedForTheNext) {
  Meter::Mark mark;
  meter_.AddModule(7);
  meter_.Arrive(mark, 0, 7);
  meter_.RemoveModule(7);
  meter_.AddModule(8);
  Finish(mark, 1);
  const ipc::ModuleTally& place = tally_.device().modules.back();
  EXPECT_EQ(place.key.get(), 8);
  EXPECT_EQ(place.finished.get(), 0);
  EXPECT_EQ(place.pending.get(), 0);
}

TEST_F(MeterTest, ModuleOverTheLimitCountsOnlyForItsTenant) {
  constexpr uint64_t kLast = ipc::DeviceTally::kMaxModules + 1;
  for (uint64_t key = 1; key <= kLast; ++key) meter_.AddModule(key);
  Meter::Mark mark;
  meter_.Arrive(mark, 1, kLast);
  Finish(mark, 1);
  EXPECT_EQ(tally_.tenants()[1].finished[0].get(), 1);
  for (const ipc::ModuleTally& module : tally_.device().modules) {
    EXPECT_EQ(module.finished.get(), 0);
  }
}

}  // namespace
}  // namespace shunter::worker
