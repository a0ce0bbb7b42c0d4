#include "server/worker/program_cache.h"

#include "base/status.h"

namespace shunter::worker {

void ProgramCache::Forget(uint64_t serial) {
  for (Recent* recent : {&recent_, &stages_}) {
    for (auto place = recent->begin(); place != recent->end();) {
      place = std::get<0>(place->key) == serial ? Drop(place) : std::next(place);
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

std::shared_ptr<Eventual<Program>> ProgramCache::FindProgram(
    const std::shared_ptr<LoadedModule>& module, const module::EntryPoint& entry_point,
    const module::CallLayout& layout, Interest& interest, Background::Kind kind) {
  const Key key(module->serial, &entry_point, nullptr, layout.dimensions);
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
      programs_.find(KeyOfStage(module.serial, entry_point, layout, at, v1::NO_DEBUGGING));
  if (found == programs_.end() || found->second->program->pending()) return nullptr;
  return found->second->program->result().value_or(nullptr);
}

std::shared_ptr<Eventual<Program>> ProgramCache::FindStage(
    const std::shared_ptr<LoadedModule>& module, const module::EntryPoint& entry_point,
    const module::CallLayout& layout, const module::StageAt& at, v1::DebugMode debug,
    Interest& interest) {
  const Key key = KeyOfStage(module->serial, entry_point, layout, at, debug);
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
  ++made_;
  if (module->cached) {
    Recent& recent = RecentFor(key);
    if (recent.size() >= kMaxPrograms) {
      Drop(std::prev(recent.end()));
      // No Work holds a stage.
      if (&recent == &recent_) ++evictions_;
    }
    recent.push_front({key, eventual, interest});
    programs_[key] = recent.begin();
  }
  // A bucket is not worth the loss of other programs. One that waits in line keeps no module.
  background_.Insist(
      kind, kind == Background::Kind::kBuckets ? Background::kOptional : 0,
      [&background = background_, weak = std::weak_ptr(module), prepare = std::move(prepare),
       wanted = std::weak_ptr(interest)]() -> Eventual<Program>::Result {
        auto program = std::make_unique<Program>();
        program->module = weak.lock();
        if (wanted.expired() || !program->module) {
          return absl::CancelledError("no submission needs the program");
        }
        const absl::Status status = prepare(*program);
        if (!status.ok()) return Background::Needing(program->scratch_size, status);
        return background.Share(std::move(program));
      },
      [eventual](Eventual<Program>::Result result) { eventual->Set(std::move(result)); },
      module->serial);
  return eventual;
}

ProgramCache::Recent::iterator ProgramCache::Drop(Recent::iterator place) {
  programs_.erase(place->key);
  return RecentFor(place->key).erase(place);
}

}  // namespace shunter::worker
