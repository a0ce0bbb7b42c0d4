// What a worker's death means for the modules of its device.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log/log.h"
#include "base/status.h"
#include "server/control/device.h"
#include "server/control/stored_module.h"

namespace shunter::control {
namespace {

// They go to the next worker in one record.
constexpr int kMaxOnProbation = 4096;

void LogVerdict(const std::string& device, const Verdict& verdict,
                const std::vector<std::shared_ptr<StoredModule>>& modules) {
  std::vector<std::string> names;
  for (const auto& module : modules) {
    if (!verdict.suspects.contains(module->key())) continue;
    names.push_back(
        absl::StrCat(Quote(module->file().manifest().name()), " (", module->file().id(), ")"));
  }
  if (names.size() < verdict.suspects.size()) names.emplace_back("a module that is not stored");
  const std::string list = Printable(absl::StrJoin(names, ", "));
  if (verdict.quarantine.count() > 0) {
    log::Error(
        absl::StrCat(device, " quarantines ", list, " for ", verdict.quarantine.count(), " s"));
  } else if (verdict.struck) {
    log::Warning(absl::StrCat(device, " blames ", list));
  } else if (!names.empty()) {
    log::Warning(absl::StrCat(device, " suspects ", list, ", whose work runs alone for ",
                              verdict.probation.count(), " s"));
  }
}

}  // namespace

absl::Status Device::CheckAdmits(const StoredModule& module) const {
  if (!has_quarantined_) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  const std::chrono::seconds left = blame_.QuarantineLeft(module.key(), Clock::now());
  if (left.count() == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "module ", Quote(module.file().manifest().name()), " is quarantined on ", name(), " for ",
      left.count(),
      " s more, since it keeps killing the device's worker; loading it again lifts that"));
}

void Device::Pardon(const StoredModule& module) {
  const std::lock_guard lock(mutex_);
  blame_.Pardon(module.key());
}

Verdict Device::Investigate(const Worker& worker, std::optional<Fault> fault) {
  std::vector<std::shared_ptr<StoredModule>> modules;
  if (recovery_.list_modules) modules = recovery_.list_modules();
  Modules resident;
  const std::set<uint64_t> proven = std::exchange(proven_, {});
  for (const auto& module : modules) {
    const bool loaded = module->PresenceOn(worker) == Presence::kLoaded;
    if (loaded) resident.push_back(module);
    if (loaded || proven.contains(module->key())) proven_.insert(module->key());
  }
  if (fault) {
    fault->loading = worker.ListLoading();
    fault->proven = proven_;
  }

  std::unique_lock lock(mutex_);
  // A worker that died before it was opened never got them.
  if (resident_.empty()) resident_ = std::move(resident);
  Verdict verdict = fault ? blame_.Judge(*fault, Clock::now()) : Verdict();
  if (verdict.quarantine.count() > 0) has_quarantined_ = true;
  lock.unlock();

  LogVerdict(name(), verdict, modules);
  probation_.Clear();
  probation_.set_probation_seconds(verdict.probation.count());
  for (const uint64_t module : verdict.suspects) {
    if (probation_.suspects_size() < kMaxOnProbation) probation_.add_suspects(module);
  }
  return verdict;
}

void Device::Reload(const std::shared_ptr<Worker>& worker,
                    const std::shared_ptr<Modules>& modules) const {
  const uint64_t memory = description_.memory_bytes();
  const uint64_t room =
      start_.memory_budget() == 0 ? memory : std::min(start_.memory_budget(), memory);
  while (!modules->empty() && worker->health().ok()) {
    const std::shared_ptr<StoredModule> module = modules->back().lock();
    modules->pop_back();
    // One that would push another out comes back at its next call.
    if (!module || module->PresenceOn(*worker) != Presence::kAbsent || !CheckAdmits(*module).ok() ||
        worker->buffer_bytes + worker->module_bytes + module->file().size() > room / 2) {
      continue;
    }
    const auto next = [this, worker, modules](const absl::Status&) { Reload(worker, modules); };
    if (module->PlaceOn(worker, next).ok()) return;
  }
}

}  // namespace shunter::control
