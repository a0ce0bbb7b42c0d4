#pragma once

#include <algorithm>
#include <memory>

#include "server/control/session.h"
#include "server/module/script.h"
#include "server/serving/model.h"

namespace shunter::serving {

// An entry point of a module, ONNX or compiled.
class ModuleModel final : public Model {
 public:
  // `entry_point` is the module's.
  ModuleModel(std::shared_ptr<Profile> profile, control::Services services,
              std::shared_ptr<control::StoredModule> module, const module::EntryPoint& entry_point)
      : Model(std::move(profile)),
        services_(services),
        module_(std::move(module)),
        entry_point_(entry_point),
        loops_(std::ranges::any_of(entry_point.manifest().programs(), module::HasLoop)) {}

  bool Binds(const std::string& device) const override;
  bool Quarantined() const override;
  bool MayLoop() const override { return loops_; }

 private:
  Cancel Run(Request request, Ran ran) override;

  const control::Services services_;
  const std::shared_ptr<control::StoredModule> module_;
  const module::EntryPoint& entry_point_;
  const bool loops_;
};

}  // namespace shunter::serving
