#pragma once

#include <ostream>

#include "server/module/tool/pack.h"

namespace shunter::module {

// As Pack, where the manifest is an ONNX file.
absl::Status PackOnnx(const PackOptions& options, std::ostream& notes);

}  // namespace shunter::module
