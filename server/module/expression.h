#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shunter::module {

// Integer arithmetic over an entry point's dimensions, in the grammar of module.proto. Immutable.
class Expression {
 public:
  // `dimensions` are the names that `text` may use.
  static absl::StatusOr<Expression> Parse(std::string_view text,
                                          std::span<const std::string> dimensions);

  // `dimensions` holds a value for each name given to Parse. Fails on overflow and on division by
  // zero, but not in an operand that `select`, `&&` or `||` passes over.
  absl::StatusOr<int64_t> Evaluate(std::span<const int64_t> dimensions) const;

  // The dimension's index, if the expression is one dimension and nothing else.
  std::optional<uint32_t> AsDimension() const;

 private:
  class Parser;
  enum class Operation : uint8_t;
  enum class Fault : uint8_t { kNone, kOverflow, kDivisionByZero };

  struct Node {
    Operation operation;
    // Indices of earlier nodes.
    uint16_t operands[3] = {};
    // A constant, or a dimension's index.
    int64_t value = 0;
  };

  Expression() = default;

  int64_t ValueOf(const Node& node, std::span<const int64_t> dimensions, Fault& fault) const;
  static int64_t Apply(Operation operation, int64_t a, int64_t b, Fault& fault);

  std::string text_;
  // The root is last.
  std::vector<Node> nodes_;
};

}  // namespace shunter::module
