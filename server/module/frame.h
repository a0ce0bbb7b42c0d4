// What names mean within one entry point, function or splice while it is planned.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "backends/hal/plan.h"
#include "server/module/module.h"

namespace shunter::module {

// Turns a verified manifest's operands into a plan's, and checks that they lie within their
// buffers.
class Frame {
 public:
  // There is a value for each name. A splice's frame also has the names and buffers of `outer`.
  Frame(const Module& module, std::vector<std::string> names, Shape values,
        const Frame* outer = nullptr);

  // `name` outlives the frame. Weights need no binding.
  void Bind(std::string_view name, const hal::Range& range) { buffers_[name] = range; }

  // Empty text is 0. `what` names the expression in errors.
  absl::StatusOr<int64_t> Evaluate(const char* what, const std::string& text, int64_t least,
                                   int64_t most);

  absl::StatusOr<uint64_t> SizeOfScratch(const v1::Scratch& scratch);
  absl::StatusOr<hal::Range> PlanRange(const v1::Range& range);
  absl::StatusOr<hal::View> PlanView(const v1::View& declared);
  absl::StatusOr<hal::Argument> PlanArgument(const v1::Argument& argument);

 private:
  hal::Range WholeBuffer(const std::string& name) const;
  absl::StatusOr<hal::Range> Slice(const std::string& buffer, uint64_t offset, uint64_t size) const;

  const Module& module_;
  const Frame* outer_;
  std::vector<std::string> names_;
  Shape values_;
  // A program repeats few expressions many times, so each is worked out once.
  absl::flat_hash_map<std::string_view, int64_t> known_;
  absl::flat_hash_map<std::string_view, hal::Range> buffers_;
};

}  // namespace shunter::module
