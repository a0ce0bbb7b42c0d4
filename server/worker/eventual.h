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

}  // namespace shunter::worker
