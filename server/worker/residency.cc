#include "server/worker/residency.h"

#include <malloc.h>

#include <algorithm>
#include <tuple>

#include "base/log/log.h"
#include "base/status.h"

namespace shunter::worker {

void Residency::Load(const internal::LoadModule& request, absl::StatusOr<UniqueFd> file,
                     std::function<void(const absl::Status&)> settle) {
  const Shared resident = by_key_[request.key()] = std::make_shared<Resident>();
  resident->policy_ = request.policy();
  resident->settle_ = std::move(settle);
  if (!file.ok()) return Conclude(*resident, file.status());
  // Closing the last fd of a large file that has been deleted is slow.
  resident->file_ = background_.Share(std::make_unique<UniqueFd>(*std::move(file)));
  Bring(resident);
}

void Residency::Unload(uint64_t key) {
  const auto node = by_key_.extract(key);
  if (!node) return;
  node.mapped()->unloaded_ = true;
  if (node.mapped()->loaded_) Uncache(*node.mapped()->loaded_);
}

const std::shared_ptr<Resident>& Residency::Find(uint64_t key) const {
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? none_ : found->second;
}

void Residency::Join(Resident& resident, uint64_t call) {
  resident.calls_.insert(call);
  resident.last_use_ = ++uses_;
}

void Residency::Leave(Resident& resident, uint64_t call) {
  if (resident.calls_.erase(call) == 0) return;
  resident.last_use_ = ++uses_;
  if (resident.calls_.empty() && resident.loaded_->bytes > 0) ++changes_;
}

void Residency::Await(const Shared& resident, uint64_t call) {
  resident->waiting_.push_back(call);
  if (!resident->loaded_ && !resident->loading_) Bring(resident);
}

void Residency::Bring(const Shared& resident) {
  struct Arrival {
    std::shared_ptr<LoadedModule> loaded;
    Duration taken;
  };
  resident->loading_ = true;
  background_.Insist(
      Background::Kind::kModules, 0,
      [&device = device_, &background = background_, load_plugin = load_plugin_,
       file = resident->file_, policy = resident->policy_]() -> absl::StatusOr<Arrival> {
        const Time start = Clock::now();
        ASSIGN_OR_RETURN(auto loaded,
                         LoadedModule::Create(device, load_plugin, file->get(), policy));
        return Arrival{background.Share(std::move(loaded)), Clock::now() - start};
      },
      [this, resident](absl::StatusOr<Arrival> arrival) {
        resident->loading_ = false;
        if (arrival.ok()) Arrive(*resident, std::move(arrival->loaded), arrival->taken);
        if (arrival.ok()) present_[resident->loaded_->serial] = resident;
        Conclude(*resident, arrival.status());
      });
}

void Residency::Arrive(Resident& resident, std::shared_ptr<LoadedModule> loaded, Duration taken) {
  const uint64_t serial = loaded->serial = ++last_serial_;
  loaded->cached = !resident.unloaded_;
  loaded->farewell = {nullptr, [this, &background = background_, serial](void*) {
                        // The allocator would keep much of what a manifest or a model has freed.
                        malloc_trim(0);
                        background.Defer([this, serial] {
                          present_.erase(serial);
                          leaving_.erase(serial);
                          ++changes_;
                        });
                      }};
  if (resident.settled()) ++reloads_;
  resident.label_ = loaded->file->manifest().name();
  resident.loaded_ = std::move(loaded);
  resident.last_use_ = ++uses_;
  // So a device that swaps modules still spends most of its time on their calls.
  resident.stays_until_ = background_.now() + std::min(2 * taken, kLongestStay);
}

void Residency::Conclude(Resident& resident, const absl::Status& status) {
  absl::Status told = status;
  if (resident.settled()) {
    told = WithContext(status, Quote(resident.label_) + " was evicted, and cannot come back");
  } else {
    resident.failure_ = status;
    if (!status.ok()) resident.file_ = nullptr;
    std::exchange(resident.settle_, nullptr)(status);
  }
  for (const uint64_t call : std::exchange(resident.waiting_, {})) hooks_.admit(call, told);
}

std::vector<Residency::Shared> Residency::ListEvictable() {
  std::vector<Shared> evictable;
  for (const auto& [serial, weak] : present_) {
    Shared resident = weak.lock();
    if (resident && resident->loaded_->bytes > 0) evictable.push_back(std::move(resident));
  }
  return evictable;
}

uint64_t Residency::EvictIdle() {
  std::vector<Shared> evictable = ListEvictable();
  std::ranges::sort(evictable, {}, [](const Shared& each) {
    return std::tuple(!each->closed_, !each->calls_.empty(), each->last_use_);
  });
  const auto idle = std::ranges::find_if(evictable, [&](const Shared& each) {
    return std::ranges::all_of(
        each->calls_, [&](uint64_t call) { return hooks_.progress(call) == Progress::kWaiting; });
  });
  if (idle == evictable.end()) return 0;
  Resident& resident = **idle;
  const uint64_t serial = resident.loaded_->serial;
  log::Debug("evicting " + Quote(resident.label_));
  ShelveCalls(resident, false);
  Uncache(*resident.loaded_);
  resident.loaded_ = nullptr;
  resident.closed_ = false;
  present_.erase(serial);
  leaving_[serial] = background_.now();
  ++evictions_;
  if (!resident.waiting_.empty()) Bring(*idle);
  return serial;
}

bool Residency::MakeWay(const Background::Plea& plea) {
  const Time now = background_.now();
  bool under_way = std::ranges::any_of(
      leaving_, [&](const auto& each) { return now < each.second + kLongestDeparture; });
  bool possible = under_way;
  Shared next;
  const auto rank = [&](const Resident& each) {
    return std::tuple(HasCallThatIs(Progress::kStepping, each), each.stays_until_);
  };
  for (const Shared& each : ListEvictable()) {
    if (!MayClose(*each, plea)) continue;
    possible = true;
    if (each->closed_) {
      under_way = true;
      ShelveCalls(*each, !plea.loads);
    } else if ((!plea.loads || now >= each->stays_until_) && (!next || rank(*each) < rank(*next))) {
      next = each;
    }
  }
  if (next && (!under_way || now >= next_closing_)) {
    next->closed_ = true;
    closed_.push_back(next);
    next_closing_ = now + kBeforeClosingAnother;
    // A call that is being prepared may itself be in line for memory. A load lets it go first.
    ShelveCalls(*next, !plea.loads);
  }
  return possible;
}

bool Residency::MayClose(const Resident& resident, const Background::Plea& plea) const {
  return plea.loads ||
         (resident.loaded_->serial != plea.module && !HasCallThatIs(Progress::kStepping, resident));
}

void Residency::Reopen() {
  for (const std::weak_ptr<Resident>& weak : std::exchange(closed_, {})) {
    const Shared resident = weak.lock();
    if (resident && std::exchange(resident->closed_, false)) Conclude(*resident, absl::OkStatus());
  }
}

uint64_t Residency::BytesOf(uint64_t serial) const {
  const auto found = present_.find(serial);
  const Shared resident = found == present_.end() ? nullptr : found->second.lock();
  return resident ? resident->loaded_->bytes : 0;
}

bool Residency::HasCallThatIs(Progress progress, const Resident& resident) const {
  if (progress == Progress::kStepping && resident.loaded_->scripts.empty() &&
      resident.loaded_->debug_scripts.empty()) {
    return false;
  }
  return std::ranges::any_of(resident.calls_,
                             [&](uint64_t call) { return hooks_.progress(call) == progress; });
}

void Residency::ShelveCalls(Resident& resident, bool preparing_too) {
  absl::erase_if(resident.calls_, [&](uint64_t call) {
    const Progress progress = hooks_.progress(call);
    const bool shelves =
        progress == Progress::kWaiting || (preparing_too && progress == Progress::kPreparing);
    if (shelves) hooks_.shelve(call);
    return shelves;
  });
}

void Residency::Uncache(LoadedModule& loaded) const {
  loaded.cached = false;
  hooks_.forget(loaded.serial);
}

}  // namespace shunter::worker
