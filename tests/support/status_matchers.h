// GoogleTest assertions for absl::Status and absl::StatusOr.
#pragma once

#include <string>

#include "base/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shunter::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// EXPECT_TRUE(Fails(result, absl::StatusCode::kNotFound, "part of the message")).
template <typename Result>
testing::AssertionResult Fails(const Result& result, absl::StatusCode code,
                               const std::string& text = "") {
  const absl::Status status = StatusOf(result);
  if (status.code() == code && std::string(status.message()).find(text) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "got " << status << "; expected " << code << " mentioning \"" << text << "\"";
}

}  // namespace shunter::test

#define EXPECT_OK(expression) EXPECT_EQ(::shunter::test::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::shunter::test::StatusOf(expression), absl::OkStatus())

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define SHUNTER_ASSERT_OK_AND_ASSIGN(result, target, expression) \
  auto result = (expression);                                    \
  ASSERT_OK(result);                                             \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSERT_OK_AND_ASSIGN(target, expression) \
  SHUNTER_ASSERT_OK_AND_ASSIGN(SHUNTER_JOIN(shunter_result_, __LINE__), target, expression)
