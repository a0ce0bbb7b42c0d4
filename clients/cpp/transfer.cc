// Reads and writes of a buffer from any host memory, which go through pinned blocks. One core
// cannot copy as fast as the bus does, so a large transfer is cut into slices with a thread each.

#include <algorithm>
#include <future>
#include <thread>

#include "base/status.h"
#include "clients/cpp/direct_calls.h"

namespace shunter::client::internal {
namespace {

// Two pieces take turns in a block, so that one is filled while the other crosses the bus.
constexpr uint64_t kPieceBytes = 2 << 20;
constexpr uint64_t kSmallestSlice = 8 << 20;
constexpr uint64_t kMaxSlices = 8;

uint64_t CountSlices(uint64_t size) {
  static const uint64_t cores = std::thread::hardware_concurrency();
  return std::max<uint64_t>(1, std::min({size / kSmallestSlice, cores / 2, kMaxSlices}));
}

}  // namespace

std::optional<absl::Status> DirectCalls::Transfer(const Resource& buffer, uint64_t offset,
                                                  std::span<std::byte> host, bool to_buffer,
                                                  const Patience& patience) {
  if (connection_.local() == nullptr || host.empty() || buffer.released) return std::nullopt;
  std::vector<std::unique_ptr<Block>> blocks(CountSlices(host.size()));
  for (std::unique_ptr<Block>& block : blocks) {
    auto taken = TakeBlock(buffer.device, 2 * std::min(host.size(), kPieceBytes), patience);
    if (GaveUp(taken.status())) return taken.status();
    if (!taken.ok()) return std::nullopt;
    block = *std::move(taken);
  }

  const auto move = [&](size_t slice, const Patience& its_patience) {
    const uint64_t start = host.size() * slice / blocks.size();
    const uint64_t end = host.size() * (slice + 1) / blocks.size();
    return TransferThrough(*blocks[slice], buffer.handle, offset + start,
                           host.subspan(start, end - start), to_buffer, its_patience);
  };
  // Only the calling thread may ask whether it has been interrupted.
  std::atomic<bool> abandoned = false;
  const Patience helpers_patience = {patience.timeout, [&] { return abandoned.load(); }};
  std::vector<std::future<absl::Status>> helpers;
  for (size_t slice = 1; slice < blocks.size(); ++slice) {
    // Deferred only if there is no thread to be had.
    helpers.push_back(std::async(move, slice, helpers_patience));
  }
  absl::Status status = move(0, patience);
  for (std::future<absl::Status>& helper : helpers) {
    abandoned = !status.ok();
    status.Update(helper.get());
  }
  // The daemon's transfers wait for the next worker.
  if (!status.ok() && blocks.front()->ring->ended()) return std::nullopt;
  for (std::unique_ptr<Block>& block : blocks) {
    if (status.ok()) ReturnBlock(std::move(block));
  }
  return status;
}

absl::Status DirectCalls::TransferThrough(const Block& block, uint64_t buffer, uint64_t offset,
                                          std::span<std::byte> host, bool to_buffer,
                                          const Patience& patience) {
  const uint64_t piece = std::min(host.size(), kPieceBytes);
  const uint64_t count = (host.size() + piece - 1) / piece;
  const Time start = Clock::now();
  const auto part = [&](uint64_t index) {
    return host.subspan(index * piece, std::min(piece, host.size() - index * piece));
  };
  const auto staged = [&](uint64_t index) { return block.memory.get() + index % 2 * piece; };
  std::array<std::shared_ptr<Outcome>, 2> outcomes;
  for (uint64_t index = 0; index < count + 2; ++index) {
    std::shared_ptr<Outcome>& outcome = outcomes[index % 2];
    if (outcome) {
      Patience rest = patience;
      if (rest.timeout) *rest.timeout -= Clock::now() - start;
      RETURN_IF_ERROR(block.ring->WaitOrCancel(*outcome, rest));
      if (!to_buffer) std::copy_n(staged(index), part(index - 2).size(), part(index - 2).data());
      if (index < count && patience.interrupted && patience.interrupted()) {
        return absl::CancelledError("the transfer was interrupted");
      }
    }
    outcome = index < count ? std::make_shared<Outcome>() : nullptr;
    if (!outcome) continue;
    if (to_buffer) std::copy_n(part(index).data(), part(index).size(), staged(index));
    std::array<uint64_t, 2> from = {block.handle, index % 2 * piece};
    std::array<uint64_t, 2> to = {buffer, offset + index * piece};
    if (!to_buffer) std::swap(from, to);
    ipc::Step step;
    block.ring->Submit(outcome,
                       EncodeCopy(step, from[0], from[1], to[0], to[1], part(index).size()));
  }
  return absl::OkStatus();
}

}  // namespace shunter::client::internal
