// The rules for functions, calls and hooks that hold at every shape.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// The first place of each, by name. These point into the manifest.
using Hooks = std::map<std::string_view, const v1::Hook*>;

// A manifest's functions so far.
class Functions {
 public:
  // The function's calls have passed CheckCall, and it outlives this.
  absl::Status Add(const v1::EntryPoint& function);

  // Checks the call against its function's signature, targets and hooks.
  absl::Status CheckCall(const v1::Call& call, const v1::Program& caller);

  // Those that a caller could fill: its own, and those that its calls leave empty. The calls have
  // passed CheckCall.
  absl::StatusOr<Hooks> HooksOf(const v1::EntryPoint& entry_point) const;

 private:
  struct Function {
    const v1::EntryPoint* declared = nullptr;
    Hooks hooks;
    // The hooks and their tensors.
    int64_t hook_parts = 0;
  };

  absl::StatusOr<Hooks> HooksOf(const v1::Program& program) const;

  std::map<std::string_view, Function> functions_;
  // Of the calls that have been checked. This bounds the work of HooksOf.
  int64_t hook_parts_ = 0;
};

// The rules that need nothing but the splice.
absl::Status CheckSpliceAlone(const v1::Splice& splice);

inline constexpr char kOpenExtent[] = "?";

// An entry point's hooks as a caller sees them: each extent is a number that every place has, or
// else kOpenExtent.
std::vector<v1::Hook> SummariseHooks(const v1::Manifest& manifest, const Hooks& hooks,
                                     const v1::EntryPoint& entry_point);

// Such as "read f32[n], write f16[n,64]".
std::string DescribeTensors(const v1::Hook& hook);

}  // namespace shunter::module
