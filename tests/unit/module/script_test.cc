#include "server/module/script.h"

#include <map>

#include "tests/support/manifests.h"

namespace shunter::module {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

class HostSteps : public testing::Test {
 protected:
  absl::StatusOr<StagePlan> Plan(uint32_t stage, int64_t count) const {
    ASSIGN_OR_RETURN(const CallLayout layout, entry_point_.LayoutAt(Shape{4}));
    return PlanStage(*module_, entry_point_, layout, {&script_, stage, {4, count, 0}}, {"cpu"});
  }

  const std::shared_ptr<const Module> module_ = Build(EveryHostStep()).value();
  const EntryPoint& entry_point_ = module_->entry_points().front();
  const Script script_ = Script::Of(entry_point_, entry_point_.manifest().programs(0));
};

TEST_F(HostSteps, AreAsFewAsTheProgramAllows) {
  const std::vector<Script::Stage>& stages = script_.stages;
  EXPECT_EQ(stages[0].reads.size(), 2);
  const Script::Stage& before = stages.at(stages[0].next);
  const Script::Stage& body = stages.at(before.next);
  EXPECT_EQ(body.next, before.next);
  EXPECT_EQ(body.otherwise, before.otherwise);
  const Script::Stage& branch = stages.at(body.otherwise);
  EXPECT_EQ(branch.otherwise, Script::kEnd);
  EXPECT_EQ(stages.at(branch.next).next, Script::kEnd);

  EXPECT_THAT(before.variables, ElementsAre(1));
  EXPECT_THAT(body.variables, IsEmpty());
}

TEST_F(HostSteps, KeepOnlyTheScratchThatOutlastsAStage) {
  std::map<std::string, bool> kept;
  for (const Script::Stage& stage : script_.stages) {
    for (const Script::Scratch& each : stage.scratch) {
      kept[each.declared->name()] = each.kept.has_value();
    }
  }
  EXPECT_THAT(kept, ElementsAre(Pair("brief", false), Pair("carried", true), Pair("flag", true),
                                Pair("own", false), Pair("sized", false)));
}

TEST_F(HostSteps, ArePlannedWithTheValuesRead) {
  ASSERT_OK_AND_ASSIGN(const StagePlan planned, Plan(1, 100));
  EXPECT_EQ(std::get<hal::Fill>(planned.plan.commands.at(0).operation).to.size, 400);
  EXPECT_EQ(planned.step.cap, 5);
  EXPECT_EQ(planned.step.fetches.at(0).range.index, 2);
  EXPECT_TRUE(Refused(Plan(1, -1), "m/forward at n=4 with count=-1: the count is not positive"));
}

}  // namespace
}  // namespace shunter::module
