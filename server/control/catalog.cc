#include "server/control/catalog.h"

#include <fcntl.h>

#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "base/status.h"
#include "proto/ipc/module_reference.h"
#include "server/control/limits.h"
#include "server/control/placement.h"
#include "server/module/onnx_import.h"

namespace shunter::control {

absl::Status Catalog::Recover() {
  ASSIGN_OR_RETURN(const auto names, store_.Recover());
  const auto restore = [this](const absl::StatusOr<std::string>& id) -> absl::Status {
    if (!id.ok() || entries_.contains(*id)) return id.status();
    ASSIGN_OR_RETURN(UniqueFd file, store_.OpenModule(*id));
    ASSIGN_OR_RETURN(std::shared_ptr<StoredModule> module, Verify(std::move(file)));
    if (module->file().id() != *id) return absl::DataLossError("its file holds another module");
    entries_[*id].module = std::move(module);
    return absl::OkStatus();
  };
  for (const auto& [name, id] : names) {
    if (const absl::Status status = restore(id); !status.ok()) {
      const std::string message = absl::StrCat("the stored module ", Quote(name),
                                               " is damaged; load it again: ", status.message());
      log::Error(message);
      names_.emplace(name, absl::DataLossError(message));
      continue;
    }
    Entry& entry = entries_.at(*id);
    const uint32_t tenant = entry.names[name] = usage_.NumberOf(store_.OwnerOf(name));
    usage_.Add(tenant, *id, entry.module->file().size());
    names_.emplace(name, id);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<StoredModule>> Catalog::Verify(UniqueFd file,
                                                              module::Module::Checksum checksum) {
  ASSIGN_OR_RETURN(auto module, module::Module::Open(file.get(), checksum));
  return std::make_shared<StoredModule>(++last_key_, std::move(module), std::move(file));
}

absl::StatusOr<std::shared_ptr<StoredModule>> Catalog::CreateTransient(
    absl::FunctionRef<absl::Status(int fd)> write, module::Module::Checksum checksum) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Upload> upload, BeginUpload());
  RETURN_IF_ERROR(write(upload->fd()));
  ASSIGN_OR_RETURN(UniqueFd file, OpenFile(upload->path(), O_RDONLY));
  return Verify(std::move(file), checksum);
}

void Catalog::Serve(const std::string& name, std::shared_ptr<StoredModule> module) {
  std::unique_lock lock(mutex_);
  const auto old = served_.extract(name);
  const bool changed = (old ? old.mapped().module : nullptr) != module;
  if (module) served_[name] = {std::move(module), {{name, 0}}};
  const bool hides = !old && changed && names_.contains(name);
  lock.unlock();
  if (hides)
    log::Warning("the repository's " + Quote(name) + " hides a stored module of that name");
  if (changed) AdvanceGeneration();
}

absl::Status Catalog::RefuseIfServed(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  if (!served_.contains(name)) return absl::OkStatus();
  return absl::FailedPreconditionError(Quote(name) +
                                       " is a model of the model repository; change it there");
}

absl::StatusOr<std::shared_ptr<Upload>> Catalog::AsModule(std::shared_ptr<Upload> upload,
                                                          const std::string& name) const {
  ASSIGN_OR_RETURN(const uint64_t size, FileSize(upload->fd()));
  ASSIGN_OR_RETURN(const Mapping file, Mapping::Shared(upload->fd(), size, Mapping::Access::kRead));
  if (!module::LooksLikeOnnx(file.bytes())) return upload;
  ASSIGN_OR_RETURN(const std::shared_ptr<Upload> wrapped, BeginUpload());
  const auto refuse = [](const std::filesystem::path&) {
    return absl::InvalidArgumentError(
        "an upload is one file; run `shunter pack` on the model, or use a model repository");
  };
  std::vector<std::string> notes;
  RETURN_IF_ERROR(module::ImportOnnx({name, file.bytes(), refuse}, wrapped->fd(), notes).status());
  for (const std::string& note : notes) log::Warning("an uploaded ONNX model's " + note);
  upload->Discard();
  return wrapped;
}

void Catalog::Load(std::shared_ptr<Upload> upload, Options options, Loaded loaded) {
  verifiers_.Post(
      [this, upload = std::move(upload), options = std::move(options), loaded = std::move(loaded)] {
        if (const absl::Status status = VerifyAndPlace(upload, options, loaded); !status.ok()) {
          upload->Discard();
          loaded(status);
          heap_.Schedule();
        }
      });
}

absl::Status Catalog::VerifyAndPlace(const std::shared_ptr<Upload>& given, const Options& options,
                                     const Loaded& loaded) {
  RETURN_IF_ERROR(RefuseIfServed(options.name));
  ASSIGN_OR_RETURN(const std::shared_ptr<Upload> upload, AsModule(given, options.name));
  ASSIGN_OR_RETURN(UniqueFd file, OpenFile(upload->path(), O_RDONLY));
  ASSIGN_OR_RETURN(std::shared_ptr<StoredModule> module, Verify(std::move(file)));
  if (auto known = Find(module->file().id()); known.ok()) module = *std::move(known);
  // Before it can cost others their place on the device. Commit has the last word.
  RETURN_IF_ERROR(CheckQuota(*module, options));
  ASSIGN_OR_RETURN(const Device* device, options.device.empty() ? FindHome(supervisor_, *module)
                                                                : supervisor_.Find(options.device));
  ASSIGN_OR_RETURN(const Link link, device->AwaitLink());
  return module->PlaceOn(link.worker, [=, this](const absl::Status& placed) {
    disk_.Post([=, this] {
      absl::StatusOr<v1::Module> result = placed.ok() ? Commit(*upload, module, options) : placed;
      upload->Discard();
      if (!result.ok()) heap_.Schedule();
      loaded(std::move(result));
    });
  });
}

absl::Status Catalog::CheckQuota(const StoredModule& module, const Options& options) const {
  std::string replaced;
  const std::lock_guard lock(mutex_);
  if (const auto old = names_.find(options.name); old != names_.end() && old->second.ok()) {
    if (entries_.at(*old->second).names.at(options.name) == options.tenant) replaced = *old->second;
  }
  return usage_.Check(options.tenant, module.file().id(), module.file().size(), replaced);
}

absl::StatusOr<v1::Module> Catalog::Commit(Upload& upload, std::shared_ptr<StoredModule> module,
                                           const Options& options) {
  const std::string id = module->file().id();
  if (*options.cancelled) return absl::CancelledError("the load was cancelled");
  RETURN_IF_ERROR(CheckQuota(*module, options));
  const bool named = !options.name.empty();
  if (named && !names_.contains(options.name) && names_.size() >= kMaxModuleNames) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the daemon has ", kMaxModuleNames, " module names, which is the limit"));
  }
  if (!entries_.contains(id)) {
    if (entries_.size() >= kMaxModules) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the daemon has ", kMaxModules, " modules, which is the limit"));
    }
    RETURN_IF_ERROR(store_.Keep(upload, id));
  }
  if (const absl::Status status =
          named ? store_.SetName(options.name, id, usage_.OwnerName(options.tenant))
                : absl::OkStatus();
      !status.ok()) {
    if (!entries_.contains(id)) store_.RemoveModule(id);
    return status;
  }

  std::unique_lock lock(mutex_);
  Entry& entry = entries_[id];
  if (!entry.module) entry.module = std::move(module);
  const uint64_t bytes = entry.module->file().size();
  if (options.hold) {
    ++entry.holds;
    usage_.Add(options.tenant, id, bytes);
  }
  std::string replaced;
  if (named) {
    replaced = DetachLocked(options.name);
    entry.names[options.name] = options.tenant;
    usage_.Add(options.tenant, id, bytes);
    names_.emplace(options.name, id);
  }
  lock.unlock();
  if (!replaced.empty()) AdvanceGeneration();
  Collect(replaced);
  for (const auto& device : supervisor_.devices()) device->Pardon(*entry.module);
  log::Info(absl::StrCat("loaded module ", id, named ? " as " + Quote(options.name) : ""));
  return DescribeEntry(entry);
}

void Catalog::RemoveName(std::string name, Done done) {
  disk_.Post([this, name = std::move(name), done = std::move(done)] { done(Unname(name)); });
}

absl::Status Catalog::Unname(const std::string& name) {
  if (!names_.contains(name)) {
    RETURN_IF_ERROR(RefuseIfServed(name));
    return absl::NotFoundError("no module is named " + Quote(name));
  }
  RETURN_IF_ERROR(store_.RemoveName(name));
  std::unique_lock lock(mutex_);
  const std::string id = DetachLocked(name);
  lock.unlock();
  AdvanceGeneration();
  Collect(id);
  log::Info("unloaded " + Quote(name));
  return absl::OkStatus();
}

// Returns the id that had the name, if any.
std::string Catalog::DetachLocked(const std::string& name) {
  const auto old = names_.extract(name);
  if (!old || !old.mapped().ok()) return "";
  usage_.Remove(entries_.at(*old.mapped()).names.extract(name).mapped(), *old.mapped());
  return *old.mapped();
}

void Catalog::DropHolds(std::string id, size_t count, Done done, uint32_t tenant) {
  disk_.Post([this, id = std::move(id), count, done = std::move(done), tenant] {
    entries_.at(id).holds -= count;
    std::unique_lock lock(mutex_);
    usage_.Remove(tenant, id, count);
    lock.unlock();
    Collect(id);
    if (done) done(absl::OkStatus());
  });
}

void Catalog::Collect(const std::string& id) {
  const auto found = entries_.find(id);
  if (found == entries_.end() || found->second.holds > 0 || !found->second.names.empty()) return;
  std::unique_lock lock(mutex_);
  auto unused = entries_.extract(found);
  lock.unlock();
  AdvanceGeneration();
  store_.RemoveModule(id);
  unused = {};
  heap_.Schedule();
}

void Catalog::AdvanceGeneration() {
  internal::Request request;
  request.set_forget_references(++generation_);
  for (const auto& device : supervisor_.devices()) {
    if (const absl::StatusOr<Link> link = device->link(); link.ok()) link->worker->Send(request);
  }
}

absl::StatusOr<const Catalog::Entry*> Catalog::FindLocked(std::string_view reference) const {
  if (const auto served = served_.find(reference); served != served_.end()) return &served->second;
  // Only one pin is taken off, which bounds the recursion.
  if (const std::string_view name = ipc::WithoutPin(reference);
      name != reference && ipc::WithoutPin(name) == name) {
    ASSIGN_OR_RETURN(const Entry* entry, FindLocked(name));
    const module::Module& file = entry->module->file();
    const std::string_view pin = reference.substr(name.size() + 1);
    if (pin == file.id() || pin == ipc::PinOfLengths(file.manifest().entry_points())) return entry;
    return absl::NotFoundError("module " + Quote(name) + " has been replaced, so nothing was run");
  }
  if (const auto name = names_.find(reference); name != names_.end()) {
    RETURN_IF_ERROR(name->second.status());
    reference = *name->second;
  }
  const auto found = entries_.find(reference);
  if (found == entries_.end()) {
    return absl::NotFoundError("no module " + Quote(reference) + " is loaded");
  }
  return &found->second;
}

absl::StatusOr<std::shared_ptr<StoredModule>> Catalog::Find(std::string_view reference) const {
  const std::lock_guard lock(mutex_);
  ASSIGN_OR_RETURN(const Entry* entry, FindLocked(reference));
  return entry->module;
}

v1::Module Catalog::DescribeEntry(const Entry& entry) const {
  v1::Module described = entry.module->Describe();
  for (const auto& [name, tenant] : entry.names) described.add_names(name);
  for (const auto& device : supervisor_.devices()) {
    if (!device->CheckAdmits(*entry.module).ok()) described.add_quarantined(device->name());
  }
  return described;
}

absl::StatusOr<v1::Module> Catalog::Describe(std::string_view reference) const {
  const std::lock_guard lock(mutex_);
  ASSIGN_OR_RETURN(const Entry* entry, FindLocked(reference));
  return DescribeEntry(*entry);
}

std::vector<v1::Module> Catalog::List() const {
  const std::lock_guard lock(mutex_);
  std::vector<v1::Module> list;
  list.reserve(entries_.size());
  for (const auto* entries : {&entries_, &served_}) {
    for (const auto& [key, entry] : *entries) list.push_back(DescribeEntry(entry));
  }
  return list;
}

std::vector<std::shared_ptr<StoredModule>> Catalog::Modules() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<StoredModule>> modules;
  for (const auto* entries : {&entries_, &served_}) {
    for (const auto& [key, entry] : *entries) modules.push_back(entry.module);
  }
  return modules;
}

std::vector<Catalog::Listed> Catalog::ListWithNames() const {
  const std::lock_guard lock(mutex_);
  std::vector<Listed> list;
  list.reserve(served_.size() + entries_.size());
  for (const auto& [name, entry] : served_) list.push_back({entry.module, {name}});
  for (const auto& [id, entry] : entries_) {
    list.push_back({entry.module, {}});
    for (const auto& [name, tenant] : entry.names) {
      if (!served_.contains(name)) list.back().names.push_back(name);
    }
  }
  return list;
}

size_t Catalog::size() const {
  const std::lock_guard lock(mutex_);
  return entries_.size();
}

}  // namespace shunter::control
