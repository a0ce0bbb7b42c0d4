#include "server/worker/program_cache.h"

#include <map>
#include <set>

#include "base/status.h"
#include "server/module/needs.h"
#include "server/worker/load_limits.h"

namespace shunter::worker {
namespace {

absl::Status LoadResources(hal::Device& device, const hal::PluginLoader& load_plugin,
                           LoadedModule& loaded) {
  ASSIGN_OR_RETURN(const module::Needs needs, module::ListNeeds(*loaded.file, device.info()));
  for (const auto& source : needs.kernels) {
    if (source) {
      ASSIGN_OR_RETURN(loaded.kernels.emplace_back(), device.LoadKernel(*source));
    }
    loaded.resources.kernels.push_back(source ? loaded.kernels.back().get() : nullptr);
  }
  for (const auto& [name, source] : needs.plugins) {
    if (!load_plugin) return absl::FailedPreconditionError("this worker runs no plug-ins");
    ASSIGN_OR_RETURN(loaded.plugins[name].function, load_plugin(source));
  }
  for (auto [entry_point, source] : needs.models) {
    if (loaded.batching.policy) source.instances = loaded.batching.policy->instances;
    ASSIGN_OR_RETURN(loaded.models[entry_point], device.LoadModel(source));
  }
  // Weights with equal contents, such as tied embeddings, are one range of the file.
  std::map<std::pair<const std::byte*, size_t>, const hal::Memory*> by_range;
  std::set<std::pair<const std::byte*, size_t>> ranges;
  uint64_t total = 0;
  for (const auto& bytes : needs.weights) {
    if (bytes && ranges.emplace(bytes->data(), bytes->size()).second) total += bytes->size();
  }
  for (const auto& bytes : needs.weights) {
    const hal::Memory*& weight = loaded.resources.weights.emplace_back();
    if (!bytes) continue;
    const hal::Memory*& known = by_range[{bytes->data(), bytes->size()}];
    if (known == nullptr) {
      auto memory = device.LoadWeight(*bytes);
      if (!memory.ok()) return Background::Needing(total, memory.status());
      known = loaded.weights.emplace_back(*std::move(memory)).get();
    }
    weight = known;
  }
  const bool indirect = device.info().capabilities.dispatches_indirectly;
  for (const module::EntryPoint& entry_point : loaded.file->entry_points()) {
    ASSIGN_OR_RETURN(auto attachments, module::ListAttachments(entry_point.manifest()));
    if (!attachments.empty()) loaded.attachments[&entry_point] = std::move(attachments);
    for (const module::v1::Program& program : entry_point.manifest().programs()) {
      if (module::ListsTarget(program, device.info().target) &&
          module::NameHostStep(program.commands(), indirect) != nullptr) {
        loaded.scripts[&program] = module::Script::Of(entry_point, program, indirect);
      }
    }
  }
  return CheckLimitsAtLoad(device, *loaded.file, loaded.resources);
}

}  // namespace

Eventual<LoadedModule>& ProgramCache::Load(const internal::LoadModule& request,
                                           absl::StatusOr<UniqueFd> file) {
  auto eventual = modules_[request.key()] = std::make_shared<Eventual<LoadedModule>>();
  background_.Insist(
      Background::Kind::kModules, 0,
      [&device = device_, &background = background_, load_plugin = load_plugin_, request,
       fd = std::make_shared<absl::StatusOr<UniqueFd>>(
           std::move(file))]() -> Eventual<LoadedModule>::Result {
        RETURN_IF_ERROR(fd->status());
        auto loaded = std::make_unique<LoadedModule>();
        loaded->key = request.key();
        ASSIGN_OR_RETURN(loaded->file,
                         module::Module::Open((*fd)->get(), module::Module::Checksum::kTrust));
        loaded->batching =
            Batching::From(request.policy(), device.info().capabilities, loaded->file->has_onnx());
        RETURN_IF_ERROR(LoadResources(device, load_plugin, *loaded));
        return background.Share(std::move(loaded));
      },
      [eventual](Eventual<LoadedModule>::Result result) { eventual->Set(std::move(result)); });
  return *eventual;
}

void ProgramCache::Unload(uint64_t key) {
  modules_.erase(key);
  for (Recent* recent : {&recent_, &stages_}) {
    for (auto place = recent->begin(); place != recent->end();) {
      place = std::get<0>(place->key) == key ? Drop(place) : std::next(place);
    }
  }
}

void ProgramCache::DropReady() {
  for (Recent* recent : {&recent_, &stages_}) {
    for (auto place = recent->begin(); place != recent->end();) {
      place = place->program->pending() ? std::next(place) : Drop(place);
    }
  }
  ++evictions_;
}

Eventual<LoadedModule>* ProgramCache::FindModule(uint64_t key) {
  const auto found = modules_.find(key);
  return found == modules_.end() ? nullptr : found->second.get();
}

std::shared_ptr<Eventual<Program>> ProgramCache::FindProgram(
    const std::shared_ptr<LoadedModule>& module, const module::EntryPoint& entry_point,
    const module::CallLayout& layout, Interest& interest, Background::Kind kind) {
  const Key key(module->key, &entry_point, nullptr, layout.dimensions);
  if (auto known = Find(key, interest)) return known;
  return Make(
      key, module, interest, kind,
      [&device = device_, &entry_point, layout](Program& program) -> absl::Status {
        const LoadedModule& loaded = *program.module;
        ASSIGN_OR_RETURN(hal::Plan plan, module::MakePlan(*loaded.file, entry_point, layout,
                                                          module::Target::Of(device.info())));
        program.scratch_size = plan.scratch_size;
        ASSIGN_OR_RETURN(program.executable, device.Prepare(std::move(plan), loaded.resources));
        return absl::OkStatus();
      });
}

ProgramCache::Key ProgramCache::KeyOfStage(uint64_t module, const module::EntryPoint& entry_point,
                                           const module::CallLayout& layout,
                                           const module::StageAt& at, v1::DebugMode debug) {
  const module::Script::Stage& stage = at.script->stages[at.stage];
  Shape values = layout.dimensions;
  for (const uint32_t variable : stage.variables) values.push_back(at.values[variable]);
  values.push_back(debug);
  return {module, &entry_point, &stage, std::move(values)};
}

std::shared_ptr<Program> ProgramCache::PeekStage(const LoadedModule& module,
                                                 const module::EntryPoint& entry_point,
                                                 const module::CallLayout& layout,
                                                 const module::StageAt& at) const {
  const auto found =
      programs_.find(KeyOfStage(module.key, entry_point, layout, at, v1::NO_DEBUGGING));
  if (found == programs_.end() || found->second->program->pending()) return nullptr;
  return found->second->program->result().value_or(nullptr);
}

std::shared_ptr<Eventual<Program>> ProgramCache::FindStage(
    const std::shared_ptr<LoadedModule>& module, const module::EntryPoint& entry_point,
    const module::CallLayout& layout, const module::StageAt& at, v1::DebugMode debug,
    Interest& interest) {
  const Key key = KeyOfStage(module->key, entry_point, layout, at, debug);
  if (auto known = Find(key, interest)) return known;
  module::Target target = module::Target::Of(device_.info());
  target.one_by_one = debug != v1::NO_DEBUGGING;
  target.watches = debug == v1::CHECK_NANS;
  return Make(
      key, module, interest, Background::Kind::kPrograms,
      [&device = device_, &entry_point, layout, at, target](Program& program) -> absl::Status {
        const LoadedModule& loaded = *program.module;
        ASSIGN_OR_RETURN(module::StagePlan planned,
                         module::PlanStage(*loaded.file, entry_point, layout, at, target));
        program.step = std::move(planned.step);
        program.scratch_size = planned.plan.scratch_size;
        for (auto& [plan, watched] : planned.pieces) {
          program.pieces.push_back({nullptr, plan.commands[0].label, std::move(watched)});
          ASSIGN_OR_RETURN(program.pieces.back().executable,
                           device.Prepare(std::move(plan), loaded.resources));
        }
        if (planned.plan.commands.empty()) return absl::OkStatus();
        ASSIGN_OR_RETURN(program.executable,
                         device.Prepare(std::move(planned.plan), loaded.resources));
        return absl::OkStatus();
      });
}

std::shared_ptr<Eventual<Program>> ProgramCache::Find(const Key& key, Interest& interest) {
  if (const auto found = programs_.find(key); found != programs_.end()) {
    // A failure may have been a passing lack of memory, so it is tried again.
    const Cached& cached = *found->second;
    interest = cached.interest.lock();
    if (cached.program->pending() ? interest != nullptr : !cached.program->failed()) {
      Recent& recent = RecentFor(key);
      recent.splice(recent.begin(), recent, found->second);
      return cached.program;
    }
    Drop(found->second);
  }
  return nullptr;
}

std::shared_ptr<Eventual<Program>> ProgramCache::Make(const Key& key,
                                                      const std::shared_ptr<LoadedModule>& module,
                                                      Interest& interest, Background::Kind kind,
                                                      Prepare prepare) {
  auto eventual = std::make_shared<Eventual<Program>>();
  interest = std::make_shared<bool>();
  if (modules_.contains(module->key)) {
    Recent& recent = RecentFor(key);
    if (recent.size() >= kMaxPrograms) {
      Drop(std::prev(recent.end()));
      // No Work holds a stage.
      if (&recent == &recent_) ++evictions_;
    }
    recent.push_front({key, eventual, interest});
    programs_[key] = recent.begin();
  }
  // A bucket is not worth the loss of other programs.
  background_.Insist(
      kind, kind == Background::Kind::kBuckets ? Background::kOptional : 0,
      [&background = background_, module, prepare = std::move(prepare),
       wanted = std::weak_ptr(interest)]() -> Eventual<Program>::Result {
        if (wanted.expired()) return absl::CancelledError("no submission needs the program");
        auto program = std::make_unique<Program>();
        program->module = module;
        const absl::Status status = prepare(*program);
        if (!status.ok()) return Background::Needing(program->scratch_size, status);
        return background.Share(std::move(program));
      },
      [eventual](Eventual<Program>::Result result) { eventual->Set(std::move(result)); });
  return eventual;
}

ProgramCache::Recent::iterator ProgramCache::Drop(Recent::iterator place) {
  programs_.erase(place->key);
  return RecentFor(place->key).erase(place);
}

}  // namespace shunter::worker
