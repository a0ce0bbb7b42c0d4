#pragma once

#include <string>
#include <vector>

#include "server/api/kserve/shared_memory.h"
#include "server/serving/model.h"

namespace shunter::api::kserve {

// Decides which of one request's tensors in CUDA regions its model uses where they are. The others
// go through the host. Offer it the inputs first.
class InPlace {
 public:
  explicit InPlace(const serving::Model& model) : model_(model) {}

  // Nowhere, if it cannot be used in place.
  control::Place ForInput(const RegionRange& range) { return Take(range, /*writes=*/false); }
  control::Place ForOutput(const RegionRange& range) { return Take(range, /*writes=*/true); }

  // Where the call must run, or empty. It lasts as long as any place that was given.
  std::string_view device() const;

 private:
  control::Place Take(const RegionRange& range, bool writes);

  const serving::Model& model_;
  std::vector<RegionRange> taken_;
};

}  // namespace shunter::api::kserve
