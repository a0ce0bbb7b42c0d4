#include "server/module/expression.h"

#include <cmath>
#include <random>

#include "server/module/limits.h"
#include "tests/support/manifests.h"

namespace shunter::module {
namespace {

absl::StatusOr<int64_t> Evaluate(const std::string& text, int64_t a = 7, int64_t b = -2) {
  const std::string names[] = {"a", "b"};
  ASSIGN_OR_RETURN(const Expression expression, Expression::Parse(text, names));
  return expression.Evaluate(Shape{a, b});
}

TEST(Expression, FollowsPrecedenceAndRoundsDown) {
  const std::pair<const char*, int64_t> cases[] = {
      {"1 + 2 * 3", 7},       {"(1 + 2) * 3", 9}, {"10 - 3 - 2", 5},
      {"100 / 10 / 5", 2},    {"a / b", -4},      {"a % b", -1},
      {"-a / 2", -4},         {"-a % 2", 1},      {"cdiv(a, 2)", 4},
      {"cdiv(-a, 2)", -3},    {"cdiv(8, 2)", 4},  {"--a", 7},
      {"min(a, b)", -2},      {"max(a,b)", 7},    {"a > b && b < 0", 1},
      {"1 || 0 && 0", 1},     {"a + 1 == 8", 1},  {"a && b", 1},
      {"select(b, 3, 4)", 3}, {" 010\t", 10},     {"9223372036854775807", INT64_MAX}};
  for (const auto& [text, value] : cases) EXPECT_EQ(Evaluate(text).value_or(99), value) << text;
}

TEST(Expression, ReportsOverflowAndDivisionByZero) {
  for (const char* text : {"a - 1", "a + a", "a * 2", "-a", "a / b", "cdiv(a, b)", "a * 2 * 0"}) {
    EXPECT_TRUE(Refused(Evaluate(text, INT64_MIN, -1), "overflows 64 bits")) << text;
  }
  EXPECT_EQ(Evaluate("a % b", INT64_MIN, -1).value_or(99), 0);
  for (const char* text : {"a / b", "a % b", "cdiv(a, b)"}) {
    EXPECT_TRUE(Refused(Evaluate(text, 1, 0), "divides by zero")) << text;
  }
}

TEST(Expression, GuardedOperandsAreNotEvaluated) {
  EXPECT_EQ(Evaluate("select(b, a / b, 5)", 1, 0).value_or(99), 5);
  EXPECT_EQ(Evaluate("b != 0 && a / b", 1, 0).value_or(99), 0);
  EXPECT_EQ(Evaluate("b == 0 || a / b", 1, 0).value_or(99), 1);
}

TEST(Expression, SyntaxErrorsSayWhatWasExpected) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "expected a number"},
      {"a +", "at the end"},
      {"(a", "expected \")\""},
      {"a b", "expected an operator at \"b\""},
      {"a // 2", "at \"/ 2\""},
      {"1.5", "at \".5\""},
      {"0x10", "not a decimal integer"},
      {"c", "\"c\" is not a dimension or a variable; here there are a, b"},
      {"pow(a, 2)", "\"pow\" is not a function"},
      {"min(a)", "takes 2 arguments"},
      {"max(a, b, 1)", "takes 2 arguments"},
      {"0 < a < 9", "cannot be chained"},
      {"9223372036854775808", "over the limit"}};
  for (const auto& [text, error] : cases) EXPECT_TRUE(Refused(Evaluate(text), error)) << text;
}

TEST(Expression, DepthAndLengthAreLimited) {
  const auto nested = [](int depth) {
    return std::string(depth, '(') + "a" + std::string(depth, ')');
  };
  EXPECT_OK(Evaluate(nested(kMaxExpressionDepth)));
  EXPECT_TRUE(Refused(Evaluate(nested(kMaxExpressionDepth + 1)), "limit of 128"));
  EXPECT_TRUE(Refused(Evaluate(std::string(4000, '-') + "a"), "limit of 128"));
  std::string sum = " 1";
  while (sum.size() < kMaxExpressionLength) sum += "+1";
  EXPECT_EQ(Evaluate(sum).value_or(0), 2048);
  EXPECT_TRUE(Refused(Evaluate(sum + " "), "4097 characters; the limit is 4096"));
}

struct Sample {
  std::string text;
  // NaN after a division by zero.
  double value;
};

// Its values stay small enough for doubles to be exact.
Sample RandomSample(std::mt19937& random, int depth) {
  if (depth == 0) {
    const Sample leaves[] = {{"a", 7}, {"b", -2}, {"0", 0}, {"3", 3}, {"-5", -5}, {"12", 12}};
    return leaves[random() % std::size(leaves)];
  }
  const Sample left = RandomSample(random, depth - 1);
  const Sample right = RandomSample(random, static_cast<int>(random() % depth));
  const double x = left.value;
  const double y = right.value;
  const double quotient = y == 0 ? NAN : x / y;
  const auto truth = [](bool holds) { return holds ? 1.0 : 0.0; };
  const Sample operators[] = {{"+", x + y},
                              {"-", x - y},
                              {"*", x * y},
                              {"/", std::floor(quotient)},
                              {"%", x - y * std::floor(quotient)},
                              {"<", truth(x < y)},
                              {"<=", truth(x <= y)},
                              {">", truth(x > y)},
                              {">=", truth(x >= y)},
                              {"==", truth(x == y)},
                              {"!=", truth(x != y)},
                              {"cdiv", std::ceil(quotient)},
                              {"min", std::min(x, y)},
                              {"max", std::max(x, y)}};
  const auto& [name, value] = operators[random() % std::size(operators)];
  return {name.size() > 2 ? name + "(" + left.text + "," + right.text + ")"
                          : "(" + left.text + name + right.text + ")",
          std::isnan(x + y) ? NAN : value};
}

TEST(Expression, AgreesWithRealArithmeticOnRandomTrees) {
  std::mt19937 random(1);
  for (int i = 0; i < 2000; ++i) {
    const auto [text, value] = RandomSample(random, 1 + i % 3);
    if (std::isnan(value)) {
      ASSERT_TRUE(Refused(Evaluate(text), "divides by zero")) << text;
    } else {
      ASSERT_EQ(Evaluate(text).value_or(INT64_MIN), static_cast<int64_t>(value)) << text;
    }
  }
}

}  // namespace
}  // namespace shunter::module
