#include "server/api/kserve/contents.h"

#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/string_tensor.h"
#include "server/api/kserve/elements.h"
#include "server/serving/types.h"

namespace shunter::api::kserve {
namespace {

class Decoder {
 public:
  Decoder(const inference::InferTensorContents& contents, DataType type, std::string& storage)
      : count_(CountContents(contents)), type_(type), storage_(storage) {}

  template <typename Element, typename Sent>
  absl::StatusOr<std::string_view> Numbers(const google::protobuf::RepeatedField<Sent>& values,
                                           const char* field) {
    RETURN_IF_ERROR(CheckHoldsAll(values.size(), field));
    if (values.empty()) return storage_;
    if constexpr (std::is_same_v<Element, Sent>) {
      return std::string_view(reinterpret_cast<const char*>(values.data()), count_ * sizeof(Sent));
    } else {
      storage_.reserve(count_ * sizeof(Element));
      for (const Sent value : values) {
        if (!std::in_range<Element>(value)) {
          using Limits = std::numeric_limits<Element>;
          return absl::InvalidArgumentError(absl::StrCat(
              "element ", storage_.size() / sizeof(Element), " is ", value, ", but ",
              serving::ToProtocol(type_), " holds ", +Limits::min(), " to ", +Limits::max()));
        }
        AppendBytesOf(static_cast<Element>(value), storage_);
      }
      return storage_;
    }
  }

  absl::StatusOr<std::string_view> Strings(
      const google::protobuf::RepeatedPtrField<std::string>& values) {
    RETURN_IF_ERROR(CheckHoldsAll(values.size(), "bytes_contents"));
    for (const std::string& value : values) AppendElement(storage_, value);
    return storage_;
  }

  absl::StatusOr<std::string_view> RawOnly() {
    RETURN_IF_ERROR(CheckHoldsAll(0, "raw_input_contents"));
    return storage_;
  }

 private:
  absl::Status CheckHoldsAll(uint64_t count, const char* field) const {
    if (count == count_) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(serving::ToProtocol(type_),
                                                   " elements belong in ", field, ", but ",
                                                   count_ - count, " are in another field"));
  }

  const uint64_t count_;
  const DataType type_;
  std::string& storage_;
};

}  // namespace

uint64_t CountContents(const inference::InferTensorContents& contents) {
  return uint64_t{0} + contents.bool_contents_size() + contents.int_contents_size() +
         contents.int64_contents_size() + contents.uint_contents_size() +
         contents.uint64_contents_size() + contents.fp32_contents_size() +
         contents.fp64_contents_size() + contents.bytes_contents_size();
}

absl::StatusOr<std::string_view> DecodeContents(const inference::InferTensorContents& contents,
                                                DataType type, std::string& storage) {
  Decoder decode(contents, type, storage);
  switch (type) {
    case DataType::kBool:
      return decode.Numbers<bool>(contents.bool_contents(), "bool_contents");
    case DataType::kI8:
      return decode.Numbers<int8_t>(contents.int_contents(), "int_contents");
    case DataType::kI16:
      return decode.Numbers<int16_t>(contents.int_contents(), "int_contents");
    case DataType::kI32:
      return decode.Numbers<int32_t>(contents.int_contents(), "int_contents");
    case DataType::kI64:
      return decode.Numbers<int64_t>(contents.int64_contents(), "int64_contents");
    case DataType::kU8:
      return decode.Numbers<uint8_t>(contents.uint_contents(), "uint_contents");
    case DataType::kU16:
      return decode.Numbers<uint16_t>(contents.uint_contents(), "uint_contents");
    case DataType::kU32:
      return decode.Numbers<uint32_t>(contents.uint_contents(), "uint_contents");
    case DataType::kU64:
      return decode.Numbers<uint64_t>(contents.uint64_contents(), "uint64_contents");
    case DataType::kF32:
      return decode.Numbers<float>(contents.fp32_contents(), "fp32_contents");
    case DataType::kF64:
      return decode.Numbers<double>(contents.fp64_contents(), "fp64_contents");
    case DataType::kString:
      return decode.Strings(contents.bytes_contents());
    default:
      return decode.RawOnly();
  }
}

}  // namespace shunter::api::kserve
