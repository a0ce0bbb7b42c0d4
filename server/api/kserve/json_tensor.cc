#include "server/api/kserve/json_tensor.h"

#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/string_tensor.h"
#include "server/api/kserve/elements.h"
#include "server/api/kserve/json_writer.h"
#include "server/api/kserve/utf8.h"
#include "server/control/limits.h"
#include "server/serving/types.h"

namespace shunter::api::kserve {
namespace {

template <typename Element>
std::optional<Element> ParseElement(std::string_view literal) {
  if constexpr (std::is_same_v<Element, bool>) {
    if (literal != "true" && literal != "false") return std::nullopt;
    return literal == "true";
  } else if constexpr (std::is_integral_v<Element>) {
    return ParseNumber<Element>(literal);
  } else {
    const std::optional<double> number = ParseNumber<double>(literal);
    if (!number) return std::nullopt;
    Element element;
    cpu::Store(static_cast<cpu::Wide<Element>>(*number), element);
    if (std::isinf(cpu::Widen(element)) && !std::isinf(*number)) return std::nullopt;
    return element;
  }
}

template <typename Element>
std::string DescribeValues() {
  if constexpr (std::is_same_v<Element, bool>) {
    return "true or false";
  } else if constexpr (std::is_integral_v<Element>) {
    using Limits = std::numeric_limits<Element>;
    return absl::StrCat("an integer from ", +Limits::min(), " to ", +Limits::max());
  } else {
    return "a number within its range";
  }
}

class TensorReader {
 public:
  TensorReader(JsonReader& reader, DataType type, uint64_t room)
      : reader_(reader), type_(type), room_(room) {}

  absl::StatusOr<std::string> Read(std::span<const int64_t> shape) {
    const auto numbers = [this]<typename Element>(Element) {
      return Flatten([this] { return ReadNumber<Element>(); });
    };
    RETURN_IF_ERROR(type_ == DataType::kString ? Flatten([this] { return ReadString(); })
                                               : VisitElementType(type_, numbers));
    RETURN_IF_ERROR(CheckElementCount(shape, count_));
    return std::move(data_);
  }

 private:
  absl::Status Flatten(absl::FunctionRef<absl::Status()> read_element) {
    if (reader_.Peek() == JsonReader::Kind::kArray) {
      return reader_.ReadArray([&] { return Flatten(read_element); });
    }
    RETURN_IF_ERROR(read_element());
    ++count_;
    if (data_.size() <= room_) return absl::OkStatus();
    return absl::InvalidArgumentError("once decoded, the inputs take more than the limit of " +
                                      FormatBytes(control::kMaxMessageBytes));
  }

  template <typename Element>
  absl::Status ReadNumber() {
    if (reader_.Peek() != JsonReader::Kind::kLiteral) {
      return Refuse(reader_.Peek() == JsonReader::Kind::kString ? "a string" : "an object",
                    DescribeValues<Element>());
    }
    ASSIGN_OR_RETURN(const std::string_view literal, reader_.ReadLiteral());
    const std::optional<Element> element = ParseElement<Element>(literal);
    if (!element) return Refuse(Printable(literal.substr(0, 64)), DescribeValues<Element>());
    AppendBytesOf(*element, data_);
    return absl::OkStatus();
  }

  // Straight into place, with the length filled in afterwards.
  absl::Status ReadString() {
    const size_t start = data_.size();
    uint32_t length = 0;
    AppendBytesOf(length, data_);
    RETURN_IF_ERROR(reader_.ReadBytes(data_));
    length = data_.size() - start - sizeof(length);
    std::memcpy(&data_[start], &length, sizeof(length));
    return absl::OkStatus();
  }

  absl::Status Refuse(const std::string& found, const std::string& expected) const {
    return absl::InvalidArgumentError(absl::StrCat("element ", count_, " is ", found, ", but ",
                                                   serving::ToProtocol(type_), " needs ",
                                                   expected));
  }

  JsonReader& reader_;
  const DataType type_;
  const uint64_t room_;
  std::string data_;
  uint64_t count_ = 0;
};

absl::Status TooLong() {
  return absl::InvalidArgumentError("as JSON the outputs take more than the limit of " +
                                    FormatBytes(control::kMaxMessageBytes) +
                                    "; ask for them with the parameter \"binary_data\"");
}

absl::Status WriteStrings(std::string_view data, std::string& json) {
  for (uint64_t index = 0; const auto element = TakeElement(data); ++index) {
    if (!IsUtf8(*element)) {
      return absl::InvalidArgumentError(
          absl::StrCat("element ", index,
                       " is not UTF-8, so JSON cannot hold it; ask for the output with the "
                       "parameter \"binary_data\""));
    }
    WriteSeparator(json);
    WriteString(*element, json);
    if (json.size() > control::kMaxMessageBytes) return TooLong();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ReadTensor(JsonReader& reader, DataType type,
                                       std::span<const int64_t> shape, uint64_t room) {
  return TensorReader(reader, type, room).Read(shape);
}

absl::Status WriteTensor(DataType type, std::string_view data, std::string& json) {
  const auto numbers = [&]<typename Element>(Element) {
    for (size_t index = 0; index < data.size() / sizeof(Element); ++index) {
      if (index > 0) json.push_back(',');
      WriteNumber(LoadElement<Element>(data, index), json);
      if (json.size() > control::kMaxMessageBytes) return TooLong();
    }
    return absl::OkStatus();
  };
  json.push_back('[');
  RETURN_IF_ERROR(type == DataType::kString ? WriteStrings(data, json)
                                            : VisitElementType(type, numbers));
  json.push_back(']');
  return absl::OkStatus();
}

}  // namespace shunter::api::kserve
