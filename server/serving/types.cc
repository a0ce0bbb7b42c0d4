#include "server/serving/types.h"

#include <algorithm>
#include <array>

namespace shunter::serving {
namespace {

struct Names {
  DataType type;
  inference::DataType config;
  std::string_view protocol;
};

constexpr auto kNames = std::to_array<Names>({
    {DataType::kUnspecified, inference::TYPE_INVALID, "INVALID"},
    {DataType::kBool, inference::TYPE_BOOL, "BOOL"},
    {DataType::kI8, inference::TYPE_INT8, "INT8"},
    {DataType::kI16, inference::TYPE_INT16, "INT16"},
    {DataType::kI32, inference::TYPE_INT32, "INT32"},
    {DataType::kI64, inference::TYPE_INT64, "INT64"},
    {DataType::kU8, inference::TYPE_UINT8, "UINT8"},
    {DataType::kU16, inference::TYPE_UINT16, "UINT16"},
    {DataType::kU32, inference::TYPE_UINT32, "UINT32"},
    {DataType::kU64, inference::TYPE_UINT64, "UINT64"},
    {DataType::kF16, inference::TYPE_FP16, "FP16"},
    {DataType::kBf16, inference::TYPE_BF16, "BF16"},
    {DataType::kF32, inference::TYPE_FP32, "FP32"},
    {DataType::kF64, inference::TYPE_FP64, "FP64"},
    {DataType::kString, inference::TYPE_STRING, "BYTES"},
});

template <typename Key>
const Names& Find(Key key, Key Names::* field) {
  const auto found = std::ranges::find(kNames, key, field);
  return found == kNames.end() ? kNames.front() : *found;
}

}  // namespace

DataType FromConfig(inference::DataType type) { return Find(type, &Names::config).type; }

inference::DataType ToConfig(DataType type) { return Find(type, &Names::type).config; }

DataType FromProtocol(std::string_view name) { return Find(name, &Names::protocol).type; }

const char* ToProtocol(DataType type) { return Find(type, &Names::type).protocol.data(); }

}  // namespace shunter::serving
