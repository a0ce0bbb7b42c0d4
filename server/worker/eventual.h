#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace shunter::worker {

// Something being made in the background, and those waiting for it. For the scheduler thread only.
template <typename T>
class Eventual {
 public:
  using Result = absl::StatusOr<std::shared_ptr<T>>;

  bool pending() const { return !result_; }
  bool failed() const { return result_ && !result_->ok(); }
  // Unless it is pending.
  const Result& result() const { return *result_; }

  // Calls `use` with the result: at once if there is one.
  template <typename Use>
  void Then(Use use) {
    if (result_) {
      use(*result_);
    } else {
      waiting_.emplace_back(std::move(use));
    }
  }

  void Set(Result result) {
    result_ = std::move(result);
    for (const auto& use : std::exchange(waiting_, {})) use(*result_);
  }

 private:
  std::optional<Result> result_;
  std::vector<std::function<void(const Result&)>> waiting_;
};

// Of something that only succeeds or fails.
using Outcome = std::shared_ptr<Eventual<void>>;

inline void Settle(Eventual<void>& outcome, const absl::Status& status) {
  outcome.Set(status.ok() ? Eventual<void>::Result(std::shared_ptr<void>()) : status);
}

}  // namespace shunter::worker
