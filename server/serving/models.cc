#include "server/serving/models.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/module/onnx_signature.h"
#include "server/serving/config.h"
#include "server/serving/module_model.h"
#include "server/serving/repository.h"

namespace shunter::serving {
namespace {

absl::Status NoSuchVersion(std::string_view name, std::string_view version) {
  return absl::NotFoundError("model " + Quote(name) + " is not serving a version " +
                             Quote(version));
}

absl::StatusOr<std::shared_ptr<Model>> Choose(const Repository::State& state, std::string_view name,
                                              std::string_view version) {
  const std::optional<int64_t> number = module::FixedExtent(version);
  if (version.empty() && !state.serving.empty()) return state.serving.rbegin()->second;
  if (number && state.serving.contains(*number)) return state.serving.at(*number);
  auto failure = number ? state.failures.find(number) : state.failures.end();
  if (failure == state.failures.end() && state.serving.empty()) failure = state.failures.begin();
  if (failure == state.failures.end()) return NoSuchVersion(name, version);
  return absl::UnavailableError(
      absl::StrCat("model ", Quote(name), " is not serving: ", failure->second.message()));
}

void AddRow(inference::RepositoryIndexResponse& index, const std::string& name,
            std::optional<int64_t> version, const char* state, const absl::Status& reason = {}) {
  auto& row = *index.add_models();
  row.set_name(name);
  if (version) row.set_version(absl::StrCat(*version));
  row.set_state(state);
  row.set_reason(Printable(std::string(reason.message())));
}

absl::Status CheckQuarantine(const Model& model) {
  if (!model.Quarantined()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "model " + Quote(model.name()) +
      " has a module that is quarantined on all its devices; loading it again lifts that");
}

void AddServing(inference::RepositoryIndexResponse& index, const Model& model) {
  const absl::Status usable = CheckQuarantine(model);
  AddRow(index, model.name(), model.version(), usable.ok() ? "READY" : "UNAVAILABLE", usable);
}

}  // namespace

Models::Models(control::Daemon& daemon)
    : daemon_(daemon),
      repository_(std::make_unique<Repository>(daemon, std::bind_front(&Models::Find, this))) {}

Models::~Models() = default;

absl::Status Models::Start(RepositoryOptions options) {
  return repository_->Start(std::move(options));
}

bool Models::started() const { return repository_->started(); }

void Models::Stop() { repository_->Stop(); }

absl::StatusOr<std::shared_ptr<Model>> Models::Find(std::string_view name,
                                                    std::string_view version) {
  if (const auto state = repository_->Find(name)) return Choose(*state, name, version);
  ASSIGN_OR_RETURN(std::shared_ptr<Model> model, Adapt(name));
  if (version.empty() || version == "1") return model;
  return NoSuchVersion(name, version);
}

absl::Status Models::CheckReady(std::string_view name, std::string_view version) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, Find(name, version));
  return CheckQuarantine(*model);
}

absl::StatusOr<std::shared_ptr<Model>> Models::Adapt(std::string_view name) {
  const size_t colon = std::min(name.find(':'), name.size());
  auto module = daemon_.services().catalog.Find(name.substr(0, colon));
  if (absl::IsNotFound(module.status()))
    return absl::NotFoundError("no model " + Quote(name) + " is loaded");
  RETURN_IF_ERROR(module.status());
  ASSIGN_OR_RETURN(const module::EntryPoint* entry_point,
                   (*module)->file().FindEntryPoint(name.substr(std::min(colon + 1, name.size()))));
  const std::lock_guard lock(mutex_);
  auto known = adapted_.find(name);
  if (known == adapted_.end() || known->second.key != (*module)->key()) {
    std::erase_if(adapted_, [](const auto& one) { return one.second.module.expired(); });
    const auto profile = std::make_shared<Profile>();
    profile->config.set_name(std::string(name));
    std::vector<std::string> ignored;
    RETURN_IF_ERROR(CompleteProfile(*entry_point, *profile, ignored));
    known =
        adapted_.insert_or_assign(std::string(name), Adapted{(*module)->key(), *module, profile})
            .first;
  }
  return std::make_shared<ModuleModel>(known->second.profile, daemon_.services(),
                                       *std::move(module), *entry_point);
}

std::vector<std::shared_ptr<Model>> Models::List(std::string_view name) {
  std::vector<std::shared_ptr<Model>> models;
  const auto add = [&](std::string_view one) {
    if (const auto state = repository_->Find(one)) {
      for (const auto& [number, model] : state->serving) models.push_back(model);
    } else if (auto model = Adapt(one); model.ok()) {
      models.push_back(*std::move(model));
    }
  };
  if (!name.empty()) {
    add(name);
    return models;
  }
  std::set<std::string> names;
  for (const auto& [one, state] : repository_->List(false)) names.insert(one);
  for (const v1::Module& module : daemon_.services().catalog.List()) {
    for (const std::string& one : module.names()) {
      names.insert(one);
      if (module.entry_points_size() == 1) continue;
      for (const v1::Signature& entry : module.entry_points())
        names.insert(one + ":" + entry.name());
    }
  }
  std::ranges::for_each(names, add);
  return models;
}

inference::RepositoryIndexResponse Models::Index() {
  inference::RepositoryIndexResponse index;
  const auto all = repository_->List(true);
  for (const auto& [name, state] : all) {
    for (const auto& [number, model] : state->serving) AddServing(index, *model);
    for (const auto& [number, failure] : state->failures) {
      AddRow(index, name, number, "UNAVAILABLE", failure);
    }
    if (state->serving.empty() && state->failures.empty()) AddRow(index, name, {}, "");
  }
  for (const std::shared_ptr<Model>& model : List("")) {
    if (!all.contains(model->name())) AddServing(index, *model);
  }
  return index;
}

void Models::Load(std::string name, std::optional<inference::ModelConfig> config, Done done) {
  repository_->Load(std::move(name), std::move(config), std::move(done));
}

void Models::Unload(std::string name, bool dependents, Done done) {
  repository_->Unload(std::move(name), dependents, std::move(done));
}

}  // namespace shunter::serving
