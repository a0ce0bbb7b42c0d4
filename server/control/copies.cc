#include "server/control/copies.h"

#include <algorithm>

#include "server/control/buffer.h"

namespace shunter::control {
namespace {

constexpr uint64_t kPieceBytes = 1 << 20;

}  // namespace

void Copies::AddRead(const Place& from, char* to) {
  if (from.size > 0) left_.push_back({.place = from, .to = to});
}

void Copies::AddWrite(std::string_view from, const Place& to) {
  if (!from.empty()) left_.push_back({{to.buffer, to.offset, from.size()}, from});
}

void Copies::Run(Done done) {
  if (left_.empty()) return done(absl::OkStatus());
  const Copy next = left_.front();
  const uint64_t size = std::min(next.place.size - next.done, kPieceBytes);
  left_.front().done += size;
  if (next.done + size == next.place.size) left_.pop_front();
  const auto copied = [this, next, done = std::move(done)](const absl::Status& status) {
    if (!status.ok()) {
      left_.clear();
      return done(status);
    }
    if (next.to != nullptr) read_.copy(next.to + next.done, read_.size());
    Run(done);
  };
  const uint64_t offset = next.place.offset + next.done;
  if (next.to != nullptr) return next.place.buffer->Read(offset, size, read_, copied);
  next.place.buffer->Write(offset, next.from.substr(next.done, size), copied);
}

}  // namespace shunter::control
