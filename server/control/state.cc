#include "server/control/state.h"

#include "base/status.h"

namespace shunter::control {

absl::Status State::damage() const { return damage_.ok() ? link_.worker->health() : damage_; }

void State::Spoil(const absl::Status& cause) {
  damage_.Update(cause);
  places_.clear();
}

// They share a buffer, since a GPU rounds each up to 2 MiB.
void State::Provide(std::span<const module::TensorLayout* const> tensors, const Done& done) {
  std::map<std::string, Place, std::less<>> added;
  uint64_t end = 0;
  for (const module::TensorLayout* tensor : tensors) {
    if (places_.contains(tensor->name)) continue;
    const uint64_t offset = (end + Place::kAlignment - 1) / Place::kAlignment * Place::kAlignment;
    added.emplace(tensor->name, Place{.offset = offset, .size = tensor->size});
    end = offset + tensor->size;
  }
  if (added.empty()) return done(absl::OkStatus());
  Buffer::Create(link_, Buffer::kOwnHandle | link_.worker->NewId(),
                 {.size = end, .state = true, .tenant = tenant_},
                 [this, added = std::move(added), done](const auto& buffer) {
                   if (!buffer.ok()) return done(WithContext(buffer.status(), "the call's state"));
                   for (const auto& [name, place] : added) {
                     places_[name] = {*buffer, place.offset, place.size};
                   }
                   done(absl::OkStatus());
                 });
}

}  // namespace shunter::control
