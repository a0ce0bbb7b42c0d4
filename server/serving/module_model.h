#pragma once

#include <memory>

#include "server/control/session.h"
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
        entry_point_(entry_point) {}

  bool Binds(const std::string& device) const override;

 private:
  Cancel Run(Request request, Ran ran) override;

  const control::Services services_;
  const std::shared_ptr<control::StoredModule> module_;
  const module::EntryPoint& entry_point_;
};

}  // namespace shunter::serving
