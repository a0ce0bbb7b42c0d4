// Tensors, to and from ONNX Runtime's values.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "backends/onnx/runtime.h"
#include "base/data_type.h"

namespace shunter::onnx {

using Value = Owned<OrtValue>;

// The value uses `bytes` in place, for reading or writing, unless they are strings, which it
// copies. They are in the host's memory, unless `elsewhere` says otherwise.
absl::StatusOr<Value> Wrap(const Runtime& runtime, DataType type, const Shape& shape,
                           std::string_view bytes, const OrtMemoryInfo* elsewhere = nullptr);

// What a run has made, in the host's memory.
class Result {
 public:
  static absl::StatusOr<Result> Read(const Runtime& runtime, Value value, DataType type);

  const Shape& shape() const { return shape_; }
  std::string_view bytes() const { return type_ == DataType::kString ? strings_ : numbers_; }

  // The bytes of the next `rows` along the first axis, which has that many left.
  std::string_view TakeRows(int64_t rows);

 private:
  Result(Value value, DataType type) : value_(std::move(value)), type_(type) {}

  absl::Status ReadStrings(const Runtime& runtime);

  Value value_;
  DataType type_;
  Shape shape_;
  uint64_t elements_ = 1;
  std::string_view numbers_;
  std::string strings_;
  size_t taken_ = 0;
};

}  // namespace shunter::onnx
