#include "server/serving/repository.h"

#include <algorithm>

#include "base/log/log.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/serving/config.h"
#include "server/serving/limits.h"

namespace shunter::serving {
namespace {

using Mode = RepositoryOptions::Mode;

// A change is taken up at the second poll after it ends.
constexpr Duration kPollInterval = std::chrono::milliseconds(500);
// For a worker that was being replaced. Few, since it may be the model that kills it.
constexpr int kRetries = 2;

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
  absl::Status status = Update(name, entry);
  if (!status.ok()) entry.config = std::move(config);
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
      if (dependents) UnloadByName(step.model_name(), true).IgnoreError();
    }
  }
  return absl::OkStatus();
}

absl::Status Repository::Update(const std::string& name, Entry& entry) {
  if (stopping_) return Stopping();
  if (entry.sources.empty()) entry.retries = kRetries;
  entry.sources = on_disk_.at(name);
  entry.unloaded = entry.awaits_steps = false;
  entry.watch = {};
  entry.changing.reset();
  const auto earlier = std::exchange(entry.failures, {});
  updating_.insert(name);
  if (absl::Status status = UpdateVersions(name, entry); !status.ok()) {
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

absl::Status Repository::UpdateVersions(const std::string& name, Entry& entry) {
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
  LoadSteps(config);

  // The text form orders a map's keys, which the binary one does not.
  const std::string text = config.DebugString();
  for (const auto& [number, path] : wanted) {
    const auto old = entry.versions.find(number);
    Loaded loaded = {.config = text + path.native()};
    if (old != entry.versions.end() && old->second.config == loaded.config &&
        !old->second.watch.Changed()) {
      entry.watch.Include(old->second.watch);
      continue;
    }
    absl::StatusOr<Version> version =
        LoadVersion({config, number, source, path}, daemon_.services(), find_, loaded.watch);
    entry.watch.Include(loaded.watch);
    if (!version.ok()) {
      entry.failures[number] = version.status();
      // Checking an ensemble again costs nothing, unless it gets as far as its warm-up.
      entry.awaits_steps = config.has_ensemble_scheduling() &&
                           (config.model_warmup().empty() || absl::IsNotFound(version.status()) ||
                            absl::IsUnavailable(version.status()));
      continue;
    }
    loaded.version = *std::move(version);
    entry.versions[number] = std::move(loaded);
    log::Info("loaded " + LabelOf(name, number));
  }
  // An old version makes way only for one that has loaded.
  const auto unwanted = [&](const auto& one) { return !wanted.contains(one.first); };
  if (!std::ranges::all_of(entry.versions, unwanted)) std::erase_if(entry.versions, unwanted);
  return absl::OkStatus();
}

void Repository::LoadSteps(const inference::ModelConfig& config) {
  if (updating_.size() > kMaxNesting) return;
  for (const auto& step : config.ensemble_scheduling().step()) {
    const std::string& name = step.model_name();
    if (!on_disk_.contains(name) || updating_.contains(name)) continue;
    Entry& entry = entries_[name];
    // Polling must not undo an unload, or try a broken step again and again.
    const bool tried = !entry.sources.empty() || entry.unloaded;
    if (!tried || (entry.versions.empty() && options_.mode != Mode::kPoll)) {
      Update(name, entry).IgnoreError();
    }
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
