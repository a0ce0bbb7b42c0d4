#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "base/task_runner.h"
#include "server/serving/model.h"

namespace shunter::serving {

// As Models::Find.
using FindModel = std::function<absl::StatusOr<std::shared_ptr<Model>>(std::string_view name,
                                                                       std::string_view version)>;

// A graph of other models' calls. Each request finds its steps' models afresh, so it follows their
// new versions. Steps that do not depend on each other overlap.
class Ensemble final : public Model {
 public:
  // Checks the graph, and the steps against the models that are serving now. Later steps start on
  // `runner`.
  static absl::StatusOr<std::shared_ptr<Ensemble>> Create(std::shared_ptr<Profile> profile,
                                                          FindModel find, TaskRunner& runner);

  Ensemble(std::shared_ptr<Profile> profile, FindModel find, TaskRunner& runner)
      : Model(std::move(profile)), find_(std::move(find)), runner_(runner) {}

  // Whether any step is.
  bool Quarantined() const override;

 private:
  Cancel Run(Request request, Ran ran) override;

  const FindModel find_;
  TaskRunner& runner_;
};

}  // namespace shunter::serving
