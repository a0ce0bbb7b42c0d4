#include "server/worker/flight_recorder.h"

#include <algorithm>

#include "base/status.h"

namespace shunter::worker {
namespace {

// The record is exact once its writer has gone, and until then a moment's error does no harm.
constexpr auto kUnordered = std::memory_order_relaxed;

std::span<const std::shared_ptr<Buffer>> BuffersWrittenBy(const Work& work) {
  const v1::Submission& submission = work.submission;
  const bool writes = submission.has_call() || submission.has_copy() || submission.has_fill() ||
                      submission.has_read_file();
  // A client's write is made again, or fails, and the rest of its buffer is none the worse.
  if (submission.has_copy() && !work.buffers.empty() && work.buffers.front()->staging) return {};
  const size_t read = submission.has_copy() ? 1 : submission.call().inputs_size();
  return std::span(work.buffers)
      .subspan(writes ? std::min(read, work.buffers.size()) : work.buffers.size());
}

}  // namespace

uint32_t FlightRecorder::Places::Take(std::atomic<uint32_t>& used, size_t size) {
  if (free_.empty()) {
    if (used_ == size) return kNowhere;
    used.store(used_ + 1, kUnordered);
    return used_++;
  }
  const uint32_t place = free_.back();
  free_.pop_back();
  return place;
}

absl::Status FlightRecorder::Keep(int fd, const internal::KeepFlightRecord& request, Time now) {
  ASSIGN_OR_RETURN(page_,
                   Mapping::Shared(fd, sizeof(ipc::FlightRecord), Mapping::Access::kReadWrite));
  record_ = reinterpret_cast<ipc::FlightRecord*>(page_.bytes().data());
  suspects_ = {request.suspects().begin(), request.suspects().end()};
  probation_ends_ = now + std::chrono::seconds(request.probation_seconds());
  return absl::OkStatus();
}

void FlightRecorder::SetOrigin(uint64_t id, uint64_t client, uint64_t step) {
  if (record_ != nullptr) flights_[id] = {.client = client, .step = step};
}

void FlightRecorder::Board(uint64_t id, const Work& work) {
  if (record_ == nullptr) return;
  Flight& flight = flights_[id];
  if (!frozen_ && !std::exchange(flight.started, true)) Start(id, work, flight);
  const bool plugins = work.script != nullptr && !work.loaded->plugins.empty();
  boarding_.members.push_back({flight.place, plugins ? State::kOnHost : State::kPaused});
  if (!suspects_.empty() && Clock::now() >= probation_ends_) suspects_.clear();
  boarding_.alone = !suspects_.empty() && suspects_.contains(work.module);
}

void FlightRecorder::Start(uint64_t id, const Work& work, Flight& flight) {
  for (const std::shared_ptr<Buffer>& buffer : BuffersWrittenBy(work)) {
    // These go with the worker.
    if (!buffer || buffer->staging || buffer->pooled != nullptr) continue;
    const uint32_t place = written_places_.Take(record_->written_used, record_->written.size());
    flight.written.push_back(place);
    if (place == kNowhere) {
      CountLeftOut(1);
    } else {
      record_->written[place].store(buffer->handle, kUnordered);
    }
  }
  flight.place = flight_places_.Take(record_->flights_used, record_->flights.size());
  if (flight.place == kNowhere) return CountLeftOut(1);
  ipc::FlightRecord::Flight& shown = record_->flights[flight.place];
  shown.module.store(work.module, kUnordered);
  shown.id.store(id, kUnordered);
  shown.client.store(flight.client, kUnordered);
  shown.step.store(flight.step, kUnordered);
  Show({flight.place}, State::kPaused);
}

void FlightRecorder::Finish(uint64_t id) {
  const auto node = flights_.extract(id);
  if (!node || !node.mapped().started || frozen_) return;
  const Flight& flight = node.mapped();
  // The loss may have cut it short between two of its steps.
  if (!flight.written.empty() && !device_.health().ok()) {
    frozen_ = true;
    return;
  }
  for (const uint32_t place : flight.written) {
    if (place == kNowhere) {
      CountLeftOut(-1);
    } else {
      record_->written[place].store(0, kUnordered);
      written_places_.Free(place);
    }
  }
  if (flight.place == kNowhere) return CountLeftOut(-1);
  Show({flight.place}, State::kNone);
  flight_places_.Free(flight.place);
}

hal::Ticket FlightRecorder::Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                                  std::span<const hal::Operation> operations) {
  if (record_ == nullptr) return device_.Issue(lane, waits, operations);
  if (lane >= lanes_.size()) lanes_.resize(lane + 1);
  Piece piece = std::exchange(boarding_, {});
  piece.waits.assign(waits.begin(), waits.end());
  piece.lane = lane;
  piece.operations = operations;
  if (held_.empty() && MayLaunch(piece)) {
    Launch(std::move(piece));
  } else {
    held_.push_back(std::move(piece));
  }
  return {lane, ++lanes_[lane].issued};
}

void FlightRecorder::Launch(Piece piece) {
  // Some may have ended while it was held.
  const auto ended =
      std::ranges::remove_if(piece.waits, std::bind_front(&FlightRecorder::HasEnded, this));
  piece.waits.erase(ended.begin(), ended.end());
  std::deque<Piece>& lane = lanes_[piece.lane].pieces;
  piece.timed = lane.empty() && piece.waits.empty();
  const Time now = Clock::now();
  for (const Member& member : std::span(piece.members).subspan(1)) Show(member, State::kInBatch);
  Show(piece.members.front(), State::kIssuing, now);
  device_.Issue(piece.lane, piece.waits, piece.operations);
  Show(piece.members.front(), State::kOnDevice, piece.timed ? now : Time());
  ++on_device_;
  alone_ = piece.alone;
  lane.push_back(std::move(piece));
}

void FlightRecorder::Poll(std::vector<hal::Completion>& completions) {
  const size_t before = completions.size();
  device_.Poll(completions);
  if (record_ == nullptr || completions.size() == before) return;
  for (const hal::Completion& completion : std::span(completions).subspan(before)) {
    if (!completion.status.ok() && !device_.health().ok()) frozen_ = true;
    Lane& lane = lanes_[completion.ticket.lane];
    for (const Member& member : lane.pieces.front().members) Show(member, member.resting);
    lane.pieces.pop_front();
    ++lane.ended;
    --on_device_;
  }
  for (size_t index = 0; on_device_ > 0 && index < lanes_.size(); ++index) {
    if (lanes_[index].pieces.empty()) continue;
    Piece& head = lanes_[index].pieces.front();
    if (head.timed || !WaitsAreOver(head)) continue;
    head.timed = true;
    Show(head.members.front(), State::kOnDevice, Clock::now());
  }
  for (; !held_.empty() && MayLaunch(held_.front()); held_.pop_front()) {
    Launch(std::move(held_.front()));
  }
}

bool FlightRecorder::WaitsAreOver(const Piece& piece) const {
  return std::ranges::all_of(piece.waits, std::bind_front(&FlightRecorder::HasEnded, this));
}

void FlightRecorder::Show(const Member& member, State state, Time since) {
  if (frozen_ || member.place == kNowhere) return;
  ipc::FlightRecord::Flight& shown = record_->flights[member.place];
  shown.since.store(std::chrono::nanoseconds(since.time_since_epoch()).count(), kUnordered);
  shown.state.store(state, std::memory_order_release);
}

void FlightRecorder::CountLeftOut(int change) {
  record_->left_out.store(left_out_ += change, kUnordered);
}

}  // namespace shunter::worker
