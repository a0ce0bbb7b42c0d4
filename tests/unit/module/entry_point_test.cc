#include "tests/support/manifests.h"

namespace shunter::module {
namespace {

using testing::ElementsAre;

constexpr const char* kManifest = R"(name: "m"
  entry_points {
    name: "forward"
    dimensions { name: "batch" min: 0 max: 9223372036854775807 }
    dimensions { name: "tokens" min: 1 max: 512 }
    inputs { name: "ids" type: I64 shape: ["batch", "tokens"] }
    inputs { name: "mask" type: BOOL shape: ["batch", "3"] alignment: 1 }
    outputs { name: "y" type: F16 shape: ["batch", "tokens - 2"] }
    programs { targets: "cpu" commands { fill { to { buffer: "y" } } } }
  }
  entry_points {
    name: "other"
    outputs { name: "y" type: F64 }
    programs { targets: "cuda" commands { fill { to { buffer: "y" } } } }
  })";

class Resolve : public testing::Test {
 protected:
  absl::StatusOr<CallLayout> With(const std::vector<GivenTensor>& inputs) {
    return module_->entry_points().front().Resolve(inputs);
  }

  absl::StatusOr<CallLayout> WithShapes(const Shape& ids, const Shape& mask,
                                        DataType type = DataType::kI64) {
    return With({{"mask", DataType::kBool, mask}, {"ids", type, ids}});
  }

  const std::shared_ptr<const Module> module_ = Build(kManifest).value();
};

TEST_F(Resolve, TakesInputsInAnyOrderAndSizesOutputs) {
  ASSERT_OK_AND_ASSIGN(const CallLayout layout, WithShapes({4, 7}, {4, 3}));
  EXPECT_THAT(layout.dimensions, ElementsAre(4, 7));
  EXPECT_THAT(layout.given, ElementsAre(1, 0));
  EXPECT_EQ(layout.inputs[0].size, 4 * 7 * 8);
  EXPECT_EQ(layout.inputs[0].alignment, 16);
  EXPECT_EQ(layout.inputs[1].alignment, 1);
  EXPECT_THAT(layout.outputs[0].shape, ElementsAre(4, 5));
  EXPECT_EQ(layout.outputs[0].size, 4 * 5 * 2);
}

TEST_F(Resolve, AcceptsEmptyTensors) {
  ASSERT_OK_AND_ASSIGN(const CallLayout layout, WithShapes({0, 7}, {0, 3}));
  EXPECT_EQ(layout.outputs[0].size, 0);
}

TEST_F(Resolve, SaysWhatWasGivenAndWhatWasExpected) {
  EXPECT_EQ(WithShapes({4, 7}, {4, 3}, DataType::kF32).status().message(),
            "m/forward: input \"ids\" is f32[4,7], expected i64[batch,tokens]");
  EXPECT_EQ(WithShapes({4, 7}, {4, 2}).status().message(),
            "m/forward: input \"mask\" is bool[4,2], expected bool[batch,3]");
  EXPECT_TRUE(Refused(WithShapes({4}, {4, 3}), "is i64[4], expected"));
  EXPECT_TRUE(Refused(WithShapes(Shape(100, 1), {4, 3}), "of rank 100"));
  EXPECT_TRUE(Refused(WithShapes({4, 7}, {5, 3}), "where this call makes batch 4"));
  EXPECT_TRUE(Refused(WithShapes({4, 513}, {4, 3}), "with tokens from 1 to 512"));
  EXPECT_TRUE(Refused(WithShapes({-4, 7}, {-4, 3}), "cannot be negative"));
  EXPECT_TRUE(Refused(WithShapes({INT64_MAX, 7}, {INT64_MAX, 3}), "overflows the size limit"));
  EXPECT_TRUE(Refused(WithShapes({4, 1}, {4, 3}),
                      "at batch=4, tokens=1: output \"y\": f16[4,-1] has a negative"));
}

TEST_F(Resolve, NeedsEachInputOnce) {
  EXPECT_TRUE(Refused(With({{"ids"}}), "input \"mask\" is missing, expected bool[batch,3]"));
  EXPECT_TRUE(Refused(With({{"ids"}, {"ids"}}), "given twice"));
  EXPECT_TRUE(
      Refused(With({{"ids"}, {"mask"}, {"a\nb"}}), "no input \"a\\nb\"; it takes ids, mask"));
}

TEST(FindEntryPoint, DefaultsToForwardAndListsTheRest) {
  ASSERT_OK_AND_ASSIGN(const auto module, Build(kManifest));
  EXPECT_EQ(module->FindEntryPoint("").value()->label(), "m/forward");
  EXPECT_EQ(module->FindEntryPoint("other").value()->Resolve({}).value().outputs[0].size, 8);
  EXPECT_TRUE(test::Fails(module->FindEntryPoint("third"), absl::StatusCode::kNotFound,
                          "it has forward, other"));
  EXPECT_TRUE(test::Fails(PlanAt(*module, {1, 3}, {"cuda"}), absl::StatusCode::kFailedPrecondition,
                          "m/forward has no program for cuda"));
}

}  // namespace
}  // namespace shunter::module
