#include "server/module/expression.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"

namespace shunter::module {

enum class Expression::Operation : uint8_t {
  kConstant,
  kDimension,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kRemainder,
  kDivideUp,
  kMin,
  kMax,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kAnd,
  kOr,
  kSelect,
};

// Precedence climbing. Each Parse method returns the index of the node that it added last.
class Expression::Parser {
 public:
  Parser(std::string_view text, std::span<const std::string> dimensions)
      : rest_(text), dimensions_(dimensions) {}

  absl::StatusOr<std::vector<Node>> Run() && {
    RETURN_IF_ERROR(ParseBinary(0).status());
    SkipSpace();
    if (!rest_.empty()) return Expected("an operator");
    return std::move(nodes_);
  }

 private:
  static_assert(2 * kMaxExpressionLength <= UINT16_MAX, "a character adds at most two nodes");

  struct Operator {
    std::string_view spelling;
    int precedence;
    Operation operation;
  };
  static constexpr int kComparison = 2;
  // A spelling comes before those that are its prefixes.
  static constexpr auto kOperators = std::to_array<Operator>({
      {"||", 0, Operation::kOr},
      {"&&", 1, Operation::kAnd},
      {"==", kComparison, Operation::kEqual},
      {"!=", kComparison, Operation::kNotEqual},
      {"<=", kComparison, Operation::kLessOrEqual},
      {">=", kComparison, Operation::kGreaterOrEqual},
      {"<", kComparison, Operation::kLess},
      {">", kComparison, Operation::kGreater},
      {"+", 3, Operation::kAdd},
      {"-", 3, Operation::kSubtract},
      {"*", 4, Operation::kMultiply},
      {"/", 4, Operation::kDivide},
      {"%", 4, Operation::kRemainder},
  });

  struct Function {
    std::string_view name;
    int operands;
    Operation operation;
  };
  static constexpr auto kFunctions = std::to_array<Function>({
      {"min", 2, Operation::kMin},
      {"max", 2, Operation::kMax},
      {"cdiv", 2, Operation::kDivideUp},
      {"select", 3, Operation::kSelect},
  });

  absl::StatusOr<uint16_t> ParseBinary(int lowest_precedence) {
    ASSIGN_OR_RETURN(uint16_t left, ParseOperand());
    bool compared = false;
    while (true) {
      SkipSpace();
      const auto* found = std::ranges::find_if(
          kOperators, [&](const Operator& known) { return rest_.starts_with(known.spelling); });
      if (found == kOperators.end() || found->precedence < lowest_precedence) return left;
      // C and Python read "a < b < c" differently, so it is given no meaning.
      if (std::exchange(compared, found->precedence == kComparison) && compared) {
        return Invalid("comparisons cannot be chained; join them with &&");
      }
      rest_.remove_prefix(found->spelling.size());
      ASSIGN_OR_RETURN(const uint16_t right, ParseBinary(found->precedence + 1));
      left = Add({found->operation, {left, right}});
    }
  }

  absl::StatusOr<uint16_t> ParseOperand() {
    if (depth_ > kMaxExpressionDepth) {
      return Invalid("it nests deeper than the limit of ", kMaxExpressionDepth);
    }
    ++depth_;
    absl::StatusOr<uint16_t> operand = ParseNested();
    --depth_;
    return operand;
  }

  absl::StatusOr<uint16_t> ParseNested() {
    if (Take('-')) {
      const uint16_t zero = Add({Operation::kConstant});
      ASSIGN_OR_RETURN(const uint16_t operand, ParseOperand());
      return Add({Operation::kSubtract, {zero, operand}});
    }
    if (Take('(')) {
      ASSIGN_OR_RETURN(const uint16_t inner, ParseBinary(0));
      if (!Take(')')) return Expected("\")\"");
      return inner;
    }
    const auto length =
        std::ranges::find_if_not(rest_, [](char c) { return absl::ascii_isalnum(c) || c == '_'; }) -
        rest_.begin();
    if (length == 0) return Expected("a number, a dimension or \"(\"");
    const std::string_view word = rest_.substr(0, length);
    rest_.remove_prefix(length);
    if (absl::ascii_isdigit(word.front())) return ParseNumber(word);
    return Take('(') ? ParseCall(word) : ParseDimension(word);
  }

  absl::StatusOr<uint16_t> ParseNumber(std::string_view word) {
    int64_t value = 0;
    const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
    if (end != word.end()) return Invalid(Quote(word), " is not a decimal integer");
    if (error != std::errc()) return Invalid(Quote(word), " is over the limit of ", INT64_MAX);
    return Add({Operation::kConstant, {}, value});
  }

  absl::StatusOr<uint16_t> ParseDimension(std::string_view name) {
    const auto found = std::find(dimensions_.begin(), dimensions_.end(), name);
    if (found == dimensions_.end()) {
      return Invalid(Quote(name), " is not a dimension or a variable; here there are ",
                     dimensions_.empty() ? "none" : absl::StrJoin(dimensions_, ", "));
    }
    return Add({Operation::kDimension, {}, found - dimensions_.begin()});
  }

  absl::StatusOr<uint16_t> ParseCall(std::string_view name) {
    const auto* function = std::ranges::find(kFunctions, name, &Function::name);
    if (function == kFunctions.end()) {
      return Invalid(Quote(name), " is not a function; there are min, max, cdiv and select");
    }
    Node node = {function->operation};
    for (int i = 0; i < function->operands; ++i) {
      ASSIGN_OR_RETURN(node.operands[i], ParseBinary(0));
      if (!Take(i + 1 < function->operands ? ',' : ')')) {
        return Invalid(Quote(name), " takes ", function->operands, " arguments in parentheses");
      }
    }
    return Add(node);
  }

  uint16_t Add(const Node& node) {
    nodes_.push_back(node);
    return nodes_.size() - 1;
  }

  void SkipSpace() {
    while (!rest_.empty() && absl::ascii_isspace(rest_.front())) rest_.remove_prefix(1);
  }

  bool Take(char wanted) {
    SkipSpace();
    if (!rest_.starts_with(wanted)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  absl::Status Expected(const char* what) const {
    return Invalid("expected ", what, " at ", rest_.empty() ? "the end" : Quote(rest_));
  }

  std::string_view rest_;
  std::span<const std::string> dimensions_;
  std::vector<Node> nodes_;
  int depth_ = 0;
};

absl::StatusOr<Expression> Expression::Parse(std::string_view text,
                                             std::span<const std::string> dimensions) {
  if (text.size() > kMaxExpressionLength) {
    return Invalid("an expression has ", text.size(), " characters; the limit is ",
                   kMaxExpressionLength);
  }
  absl::StatusOr<std::vector<Node>> nodes = Parser(text, dimensions).Run();
  if (!nodes.ok()) return WithContext(nodes.status(), "expression " + Quote(text));
  Expression expression;
  expression.text_ = text;
  expression.nodes_ = *std::move(nodes);
  return expression;
}

absl::StatusOr<int64_t> Expression::Evaluate(std::span<const int64_t> dimensions) const {
  Fault fault = Fault::kNone;
  const int64_t value = ValueOf(nodes_.back(), dimensions, fault);
  if (fault == Fault::kNone) return value;
  return Invalid("expression ", Quote(text_),
                 fault == Fault::kOverflow ? " overflows 64 bits" : " divides by zero");
}

std::optional<uint32_t> Expression::AsDimension() const {
  if (nodes_.back().operation != Operation::kDimension) return std::nullopt;
  return nodes_.back().value;
}

int64_t Expression::ValueOf(const Node& node, std::span<const int64_t> dimensions,
                            Fault& fault) const {
  const auto operand = [&](int i) { return ValueOf(nodes_[node.operands[i]], dimensions, fault); };
  switch (node.operation) {
    case Operation::kConstant:
      return node.value;
    case Operation::kDimension:
      return dimensions[node.value];
    case Operation::kAnd:
      return operand(0) != 0 && operand(1) != 0;
    case Operation::kOr:
      return operand(0) != 0 || operand(1) != 0;
    case Operation::kSelect:
      return operand(operand(0) != 0 ? 1 : 2);
    default:
      const int64_t a = operand(0);
      const int64_t b = operand(1);
      return fault == Fault::kNone ? Apply(node.operation, a, b, fault) : 0;
  }
}

int64_t Expression::Apply(Operation operation, int64_t a, int64_t b, Fault& fault) {
  int64_t result = 0;
  switch (operation) {
    case Operation::kAdd:
      if (__builtin_add_overflow(a, b, &result)) fault = Fault::kOverflow;
      return result;
    case Operation::kSubtract:
      if (__builtin_sub_overflow(a, b, &result)) fault = Fault::kOverflow;
      return result;
    case Operation::kMultiply:
      if (__builtin_mul_overflow(a, b, &result)) fault = Fault::kOverflow;
      return result;
    case Operation::kMin:
      return std::min(a, b);
    case Operation::kMax:
      return std::max(a, b);
    case Operation::kEqual:
      return a == b;
    case Operation::kNotEqual:
      return a != b;
    case Operation::kLess:
      return a < b;
    case Operation::kLessOrEqual:
      return a <= b;
    case Operation::kGreater:
      return a > b;
    case Operation::kGreaterOrEqual:
      return a >= b;
    default:
      break;
  }
  if (b == 0) {
    fault = Fault::kDivisionByZero;
    return 0;
  }
  // The processor traps on INT64_MIN / -1, and on its remainder too.
  if (b == -1) {
    return operation == Operation::kRemainder ? 0 : Apply(Operation::kSubtract, 0, a, fault);
  }
  const bool inexact = a % b != 0;
  const bool negative = (a < 0) != (b < 0);
  if (operation == Operation::kRemainder) return a % b + (inexact && negative ? b : 0);
  if (operation == Operation::kDivideUp) return a / b + (inexact && !negative ? 1 : 0);
  return a / b - (inexact && negative ? 1 : 0);
}

}  // namespace shunter::module
