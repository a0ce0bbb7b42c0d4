#include "server/serving/repository.h"

#include <algorithm>

#include "base/log/log.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/serving/config.h"
#include "server/serving/limits.h"
#include "server/serving/warmup.h"

namespace shunter::serving {
namespace {

using Mode = RepositoryOptions::Mode;

// A change is taken up at the second poll after it ends.
constexpr Duration kPollInterval = std::chrono::milliseconds(500);
// For a worker that died. Only one, since it may be the model that kills it.
constexpr int kRetries = 1;

absl::Status Stopping() { return absl::UnavailableError("the daemon is shutting down"); }

std::string LabelOf(const std::string& name, std::optional<int64_t> version) {
  return absl::StrCat("model ", Quote(name), version ? absl::StrCat(" version ", *version) : "");
}

}  // namespace

Repository::~Repository() {
  Stop();
  if (thread_.joinable()) thread_.join();
}

absl::Status Repository::Start(RepositoryOptions options) {
  options_ = std::move(options);
  ASSIGN_OR_RETURN(on_disk_, FindModels(options_.directories));
  for (const std::string& name : options_.initial) {
    if (name == "*" || on_disk_.contains(name)) continue;
    return absl::NotFoundError("the model repository has no model " + Quote(name));
  }
  started_ = options_.directories.empty();
  if (started_) return absl::OkStatus();
  daemon_.supervisor().SetStarting(true);
  thread_ = std::thread([this] { Run(); });
  return absl::OkStatus();
}

void Repository::Stop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_one();
}

void Repository::Load(std::string name, std::optional<inference::ModelConfig> config,
                      Models::Done done) {
  Post([this, name = std::move(name),
        config = std::move(config)] { return LoadByName(name, config); },
       std::move(done));
}

void Repository::Unload(std::string name, bool dependents, Models::Done done) {
  Post([this, name = std::move(name), dependents] { return UnloadByName(name, dependents); },
       std::move(done));
}

void Repository::Post(std::function<absl::Status()> task, Models::Done done) {
  if (options_.directories.empty()) {
    return done(absl::FailedPreconditionError("the daemon has no --model-repository"));
  }
  std::unique_lock lock(mutex_);
  if (!stopping_ && tasks_.size() < kMaxModels) {
    tasks_.emplace_back(std::move(task), std::move(done));
    changed_.notify_one();
    return;
  }
  lock.unlock();
  done(stopping_ ? Stopping()
                 : absl::ResourceExhaustedError(absl::StrCat(
                       kMaxModels, " loads and unloads are waiting, which is the limit")));
}

std::shared_ptr<const Repository::State> Repository::Find(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = published_.find(name);
  return found == published_.end() ? nullptr : found->second;
}

std::map<std::string, std::shared_ptr<const Repository::State>> Repository::List(
    bool from_disk) const {
  std::unique_lock lock(mutex_);
  std::map<std::string, std::shared_ptr<const State>> all(published_.begin(), published_.end());
  lock.unlock();
  if (!from_disk) return all;
  if (const auto found = FindModels(options_.directories); found.ok()) {
    for (const auto& [name, sources] : *found) all.try_emplace(name, std::make_shared<State>());
  }
  return all;
}

void Repository::Run() {
  LoadInitial();
  daemon_.supervisor().SetStarting(false);
  started_ = true;
  Time next_poll = Clock::now() + kPollInterval;
  std::unique_lock lock(mutex_);
  while (!stopping_ || !tasks_.empty()) {
    if (options_.mode == Mode::kPoll && Clock::now() >= next_poll) {
      lock.unlock();
      Poll();
      next_poll = Clock::now() + kPollInterval;
      lock.lock();
    } else if (!tasks_.empty()) {
      const auto [task, done] = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      done(stopping_ ? Stopping() : task());
      lock.lock();
    } else if (options_.mode == Mode::kPoll) {
      changed_.wait_until(lock, next_poll);
    } else {
      changed_.wait(lock);
    }
  }
}

void Repository::LoadInitial() {
  const auto listed = [&](const std::string& name) {
    return std::ranges::count(options_.initial, name) > 0;
  };
  for (const auto& [name, sources] : on_disk_) {
    const bool wanted = options_.mode != Mode::kExplicit || listed("*") || listed(name);
    if (wanted && !entries_.contains(name)) Update(name, entries_[name]).IgnoreError();
  }
}

void Repository::Poll() {
  if (!daemon_.services().admission.CheckOpen().ok()) return;
  auto found = FindModels(options_.directories);
  if (std::exchange(listing_, found.status()) != found.status() && !found.ok()) {
    log::Warning(absl::StrCat("the models stay as they are: ", found.status().message()));
  }
  if (!found.ok()) return;
  on_disk_ = *std::move(found);
  for (const auto& [name, sources] : on_disk_) entries_.try_emplace(name);
  for (auto next = entries_.begin(); next != entries_.end();) {
    auto& [name, entry] = *next;
    const auto present = on_disk_.find(name);
    if (present != on_disk_.end()) {
      if (!entry.unloaded && IsDue(entry, present->second)) Update(name, entry).IgnoreError();
    } else if (entry.sources.empty() || IsDue(entry, {})) {
      if (!entry.versions.empty()) log::Info(LabelOf(name, {}) + " has left the repository");
      Publish(name, nullptr);
      next = entries_.erase(next);
      continue;
    }
    ++next;
  }
}

bool Repository::IsDue(Entry& entry, const Sources& sources) {
  std::pair now(sources, entry.watch.Sample());
  if (now.first != entry.sources || now.second != entry.watch.stamps()) {
    entry.retries = kRetries;
    return std::exchange(entry.changing, now) == now;
  }
  entry.changing.reset();
  const bool may_pass = std::ranges::any_of(
      entry.failures, [](const auto& one) { return absl::IsUnavailable(one.second); });
  return entry.awaits_steps || (may_pass && entry.retries-- > 0);
}

absl::Status Repository::LoadByName(const std::string& name,
                                    std::optional<inference::ModelConfig> config) {
  ASSIGN_OR_RETURN(on_disk_, FindModels(options_.directories));
  if (!on_disk_.contains(name)) {
    return absl::NotFoundError("the model repository has no model " + Quote(name));
  }
  Entry& entry = entries_[name];
  std::swap(entry.config, config);
  const Watch earlier = entry.watch;
  refreshed_.clear();
  absl::Status status = Update(name, entry, true);
  if (status.ok() || !entry.config) return status;
  // Polling carries on as if it had not been asked.
  entry.config = std::move(config);
  entry.watch.Include(earlier);
  return status;
}

absl::Status Repository::UnloadByName(const std::string& name, bool dependents) {
  ASSIGN_OR_RETURN(on_disk_, FindModels(options_.directories));
  if (!on_disk_.contains(name) && !entries_.contains(name)) {
    return absl::NotFoundError("the model repository has no model " + Quote(name));
  }
  Entry& entry = entries_[name];
  const std::map<int64_t, Loaded> versions = std::move(entry.versions);
  entry = {.sources = std::move(entry.sources), .unloaded = true};
  for (const auto& [number, loaded] : versions) {
    entry.failures[number] = absl::UnavailableError("unloaded");
  }
  if (versions.empty()) entry.failures[std::nullopt] = absl::UnavailableError("unloaded");
  Publish(name, &entry);
  log::Info("unloaded " + LabelOf(name, {}));
  for (const auto& [number, loaded] : versions) {
    for (const auto& step : loaded.version.model->config().ensemble_scheduling().step()) {
      if (dependents && !IsStep(step.model_name()))
        UnloadByName(step.model_name(), true).IgnoreError();
    }
  }
  return absl::OkStatus();
}

bool Repository::IsStep(const std::string& name) const {
  const auto named = [&](const auto& step) { return step.model_name() == name; };
  for (const auto& [other, entry] : entries_) {
    for (const auto& [number, loaded] : entry.versions) {
      if (std::ranges::any_of(loaded.version.model->config().ensemble_scheduling().step(), named))
        return true;
    }
  }
  return false;
}

absl::Status Repository::Update(const std::string& name, Entry& entry, bool requested) {
  if (stopping_) return Stopping();
  // A drain finishes what clients have asked for, and nothing else.
  if (!requested) RETURN_IF_ERROR(daemon_.services().admission.CheckOpen());
  if (entry.sources.empty()) entry.retries = kRetries;
  entry.sources = on_disk_.at(name);
  entry.unloaded = entry.awaits_steps = false;
  entry.watch = {};
  entry.changing.reset();
  const auto earlier = std::exchange(entry.failures, {});
  updating_.insert(name);
  if (absl::Status status = UpdateVersions(name, entry, requested); !status.ok()) {
    entry.failures[std::nullopt] = std::move(status);
  }
  updating_.erase(name);
  Publish(name, &entry);
  absl::Status first;
  for (const auto& [version, failure] : entry.failures) {
    const absl::Status described = WithContext(failure, LabelOf(name, version) + " did not load");
    if (entry.failures != earlier) log::Error(std::string(described.message()));
    first.Update(described);
  }
  return first;
}

absl::Status Repository::UpdateVersions(const std::string& name, Entry& entry, bool requested) {
  const std::filesystem::path& source = entry.sources.front();
  if (entry.sources.size() > 1) {
    return module::Invalid("both ", Quote(source.native()), " and ",
                           Quote(entry.sources[1].native()), " have that name");
  }
  ASSIGN_OR_RETURN(inference::ModelConfig config,
                   entry.config ? *entry.config : ReadConfig(source, entry.watch));
  if (!config.name().empty() && config.name() != name) {
    return module::Invalid("the configuration's name is ", Quote(config.name()),
                           ", which is not its folder's");
  }
  config.set_name(name);
  RETURN_IF_ERROR(CheckConfig(config));
  ASSIGN_OR_RETURN(const auto wanted, FindVersions(source, config.version_policy(), entry.watch));
  LoadSteps(config, requested);
  // A version that has not changed keeps its module, and would keep that module's strikes.
  for (const auto& [number, loaded] : entry.versions) {
    if (!requested || !loaded.version.module) continue;
    for (const auto& device : daemon_.supervisor().devices()) {
      device->Pardon(*loaded.version.module);
    }
  }
  for (const auto& [number, path] : wanted) {
    absl::Status status = UpdateVersion({config, number, source, path, stopping_}, entry);
    if (!status.ok()) entry.failures[number] = std::move(status);
  }
  // An old version makes way only for one that has loaded. The lowest goes first.
  std::erase_if(entry.versions, [&](const auto& one) {
    return entry.versions.size() > wanted.size() && !wanted.contains(one.first);
  });
  return absl::OkStatus();
}

absl::Status Repository::UpdateVersion(const VersionSource& source, Entry& entry) {
  // The text form orders a map's keys, which the binary one does not.
  Loaded loaded = {.config = source.config.DebugString() + source.path.native()};
  const auto old = entry.versions.find(source.number);
  if (old != entry.versions.end() && old->second.config == loaded.config &&
      !old->second.watch.Changed()) {
    entry.watch.Include(old->second.watch);
    return absl::OkStatus();
  }
  absl::StatusOr<Version> version = LoadVersion(source, daemon_.services(), find_, loaded.watch);
  if (!version.ok() && source.config.has_ensemble_scheduling()) entry.awaits_steps = true;
  const absl::Status status =
      version.ok() ? WarmUp(*version->model, source.folder, version->devices, loaded.watch)
                   : version.status();
  entry.watch.Include(loaded.watch);
  RETURN_IF_ERROR(status);
  loaded.version = *std::move(version);
  entry.versions[source.number] = std::move(loaded);
  log::Info("loaded " + LabelOf(source.config.name(), source.number));
  return absl::OkStatus();
}

void Repository::LoadSteps(const inference::ModelConfig& config, bool requested) {
  if (updating_.size() > kMaxNesting) return;
  std::set<std::string> names;
  for (const auto& step : config.ensemble_scheduling().step()) names.insert(step.model_name());
  for (const std::string& name : names) {
    if (!on_disk_.contains(name) || updating_.contains(name)) continue;
    Entry& entry = entries_[name];
    // Polling must not undo an unload, or try a broken step again and again.
    const bool tried = !entry.sources.empty() || entry.unloaded;
    if (!tried || (requested && refreshed_.insert(name).second))
      Update(name, entry, requested).IgnoreError();
  }
}

void Repository::Publish(const std::string& name, const Entry* entry) {
  std::shared_ptr<State> state;
  std::shared_ptr<control::StoredModule> latest;
  if (entry != nullptr) {
    state = std::make_shared<State>(State{.failures = entry->failures});
    for (const auto& [number, loaded] : entry->versions) {
      state->serving[number] = loaded.version.model;
      latest = loaded.version.module;
    }
  }
  daemon_.services().catalog.Serve(name, std::move(latest));
  std::unique_lock lock(mutex_);
  const auto old = published_.extract(name);
  if (state) published_[name] = std::move(state);
  lock.unlock();
}

}  // namespace shunter::serving
