// Shunter's element types, as a model configuration and the KServe protocol name them.
#pragma once

#include <string_view>

#include "base/data_type.h"
#include "inference/model_config.pb.h"

namespace shunter::serving {

// Each gives its own kind of "unspecified" for what is not a type.
DataType FromConfig(inference::DataType type);
inference::DataType ToConfig(DataType type);
// "FP32", "BYTES".
DataType FromProtocol(std::string_view name);
const char* ToProtocol(DataType type);

}  // namespace shunter::serving
