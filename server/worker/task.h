// Coroutines, for work that waits several times. Steps drives them.
#pragma once

#include <coroutine>
#include <exception>
#include <utility>

#include "base/status.h"

// As RETURN_IF_ERROR and ASSIGN_OR_RETURN. GCC 12 destroys a lambda or a braced aggregate twice if
// it is a temporary of a statement that has a co_await, so such a value gets a name first.
#define CO_RETURN_IF_ERROR(expression)                  \
  do {                                                  \
    absl::Status shunter_status = (expression);         \
    if (!shunter_status.ok()) co_return shunter_status; \
  } while (false)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define SHUNTER_CO_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                   \
  if (!result.ok()) co_return std::move(result).status();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define CO_ASSIGN_OR_RETURN(target, expression) \
  SHUNTER_CO_ASSIGN_OR_RETURN(SHUNTER_JOIN(shunter_result_, __LINE__), target, expression)

namespace shunter::worker {

// It starts when it is awaited, and gives a status. Destroying it part way cancels it: its
// variables, and the tasks that it awaits, are destroyed and nothing more of it runs.
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct ReturnToCaller : std::suspend_always {
    static std::coroutine_handle<> await_suspend(Handle ended) noexcept {
      return ended.promise().caller;
    }
  };

  struct promise_type {
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() { return {}; }
    static ReturnToCaller final_suspend() noexcept { return {}; }
    void return_value(absl::Status status) { result = std::move(status); }
    static void unhandled_exception() { std::terminate(); }

    absl::Status result;
    std::coroutine_handle<> caller = std::noop_coroutine();
  };

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Task& operator=(Task other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  Handle handle() const { return handle_; }

  static bool await_ready() { return false; }
  Handle await_suspend(std::coroutine_handle<> caller) const {
    handle_.promise().caller = caller;
    return handle_;
  }
  absl::Status await_resume() const { return handle_.promise().result; }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace shunter::worker
