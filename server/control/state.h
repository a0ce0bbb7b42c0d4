#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "server/control/buffer.h"
#include "server/control/call.h"
#include "server/module/entry_point.h"

namespace shunter::control {

// The tensors that a module's calls read as well as write, on one worker: those of a sequence from
// its start to its end, or those of a lone call. All but link() is for one call at a time.
class State {
 public:
  State(Link link, uint32_t tenant) : link_(std::move(link)), tenant_(tenant) {}

  const Link& link() const { return link_; }

  // Why its contents are gone or cannot be trusted, or OK.
  absl::Status damage() const;
  // Frees the memory. The first cause is kept.
  void Spoil(const absl::Status& cause);

  // Gives zeros to those of the tensors that it lacks. It must stay until `done` is called, which
  // may be at once.
  void Provide(std::span<const module::TensorLayout* const> tensors, const Done& done);
  // Of a tensor that has been provided.
  const Place& PlaceOf(std::string_view name) const { return places_.find(name)->second; }

 private:
  const Link link_;
  const uint32_t tenant_;
  absl::Status damage_;
  std::map<std::string, Place, std::less<>> places_;
};

}  // namespace shunter::control
