#include "backends/onnx/value.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "base/onnx_type.h"
#include "base/status.h"
#include "base/string_tensor.h"

namespace shunter::onnx {
namespace {

absl::StatusOr<Value> CopyStrings(const Runtime& runtime, const Shape& shape,
                                  std::string_view bytes) {
  const Api& api = runtime.api();
  const uint64_t count = CountElements(shape);
  // First, so that a shape with no data behind it allocates nothing.
  RETURN_IF_ERROR(CheckElements(bytes, count));
  OrtAllocator* allocator = nullptr;
  RETURN_IF_ERROR(runtime.Check(api.GetAllocatorWithDefaultOptions(&allocator)));
  ASSIGN_OR_RETURN(Value value,
                   runtime.Make(api.ReleaseValue, api.CreateTensorAsOrtValue, allocator,
                                shape.data(), shape.size(), ToOnnxType(DataType::kString)));
  for (uint64_t index = 0; index < count; ++index) {
    const std::string_view element = TakeElement(bytes).value_or("");
    char* room = nullptr;
    RETURN_IF_ERROR(runtime.Check(
        api.GetResizedStringTensorElementBuffer(value.get(), index, element.size(), &room)));
    element.copy(room, element.size());
  }
  return value;
}

}  // namespace

absl::StatusOr<Value> Wrap(const Runtime& runtime, DataType type, const Shape& shape,
                           std::string_view bytes, const OrtMemoryInfo* elsewhere) {
  if (type == DataType::kString) return CopyStrings(runtime, shape, bytes);
  const Api& api = runtime.api();
  return runtime.Make(api.ReleaseValue, api.CreateTensorWithDataAsOrtValue,
                      elsewhere != nullptr ? elsewhere : runtime.host_memory(),
                      const_cast<char*>(bytes.data()), bytes.size(), shape.data(), shape.size(),
                      ToOnnxType(type));
}

absl::StatusOr<Result> Result::Read(const Runtime& runtime, Value value, DataType type) {
  const Api& api = runtime.api();
  Result result(std::move(value), type);
  OrtValue* const made = result.value_.get();
  ASSIGN_OR_RETURN(const auto about, runtime.Make(api.ReleaseTensorTypeAndShapeInfo,
                                                  api.GetTensorTypeAndShape, made));
  int element = 0;
  RETURN_IF_ERROR(runtime.Check(api.GetTensorElementType(about.get(), &element)));
  if (element != ToOnnxType(type)) {
    return absl::AbortedError(
        absl::StrCat("it came out as ", NameOf(FromOnnxType(element)), ", not ", NameOf(type)));
  }
  size_t rank = 0;
  RETURN_IF_ERROR(runtime.Check(api.GetDimensionsCount(about.get(), &rank)));
  if (rank > kMaxOnnxRank) {
    return absl::AbortedError(absl::StrCat("its rank is ", rank, "; the limit is ", kMaxOnnxRank));
  }
  result.shape_.resize(rank);
  RETURN_IF_ERROR(runtime.Check(api.GetDimensions(about.get(), result.shape_.data(), rank)));
  result.elements_ = CountElements(result.shape_);
  if (result.elements_ == 0) return result;
  if (type == DataType::kString) {
    RETURN_IF_ERROR(result.ReadStrings(runtime));
  } else {
    void* data = nullptr;
    RETURN_IF_ERROR(runtime.Check(api.GetTensorMutableData(made, &data)));
    result.numbers_ = {static_cast<const char*>(data), result.elements_ * SizeOf(type)};
  }
  return result;
}

absl::Status Result::ReadStrings(const Runtime& runtime) {
  const Api& api = runtime.api();
  size_t size = 0;
  RETURN_IF_ERROR(runtime.Check(api.GetStringTensorDataLength(value_.get(), &size)));
  if (size > UINT32_MAX) return absl::ResourceExhaustedError("its strings take over 4 GiB");
  std::string text(size, '\0');
  std::vector<size_t> starts(elements_ + 1, size);
  RETURN_IF_ERROR(runtime.Check(
      api.GetStringTensorContent(value_.get(), text.data(), size, starts.data(), elements_)));
  for (uint64_t index = 0; index < elements_; ++index) {
    AppendElement(strings_, {text.data() + starts[index], text.data() + starts[index + 1]});
  }
  return absl::OkStatus();
}

std::string_view Result::TakeRows(int64_t rows) {
  const uint64_t count = elements_ / shape_.front() * rows;
  const std::string_view rest = bytes().substr(taken_);
  std::string_view after = rest.substr(count * SizeOf(type_));
  for (uint64_t index = 0; index < count && type_ == DataType::kString; ++index) TakeElement(after);
  taken_ += rest.size() - after.size();
  return rest.substr(0, rest.size() - after.size());
}

}  // namespace shunter::onnx
