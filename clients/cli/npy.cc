#include "clients/cli/npy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/data_type.h"
#include "base/status.h"

namespace shunter::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// Indexed by DataType, less one.
constexpr std::array<std::string_view, 13> kTypeCodes = {"b1", "i1", "i2", "i4", "i8", "u1", "u2",
                                                         "u4", "u8", "f2", "V2", "f4", "f8"};

struct Header {
  DataType type = DataType::kUnspecified;
  bool big_endian = false;
  bool column_major = false;
  std::vector<int64_t> shape;
};

absl::Status Malformed(const std::string& why) {
  return absl::InvalidArgumentError("not a usable .npy file: " + why);
}

// The text that follows `key` and its colon in a Python dictionary; empty if it is not there.
absl::string_view ValueOf(absl::string_view dictionary, absl::string_view key) {
  for (const char* quote : {"'", "\""}) {
    const std::string quoted = absl::StrCat(quote, key, quote);
    const size_t at = dictionary.find(quoted);
    if (at == absl::string_view::npos) continue;
    absl::string_view rest = absl::StripAsciiWhitespace(dictionary.substr(at + quoted.size()));
    if (absl::ConsumePrefix(&rest, ":")) return absl::StripAsciiWhitespace(rest);
  }
  return {};
}

absl::Status ParseType(absl::string_view value, Header& header) {
  if (absl::StartsWith(value, "[")) return Malformed("it holds records, which no tensor can");
  if (value.empty() || (value[0] != '\'' && value[0] != '"')) return Malformed("it has no descr");
  const std::string descr(value.substr(1, value.find(value[0], 1) - 1));
  std::string_view code = descr;
  header.big_endian = code.starts_with('>');
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  const auto found = std::ranges::find(kTypeCodes, code);
  if (found == kTypeCodes.end()) {
    return Malformed(
        absl::StrCat("its type is ", Quote(descr),
                     "; a tensor takes bool, integers of 8 to 64 bits, f16, bf16, f32 or f64"));
  }
  header.type = static_cast<DataType>(found - kTypeCodes.begin() + 1);
  return absl::OkStatus();
}

absl::Status ParseShape(absl::string_view value, Header& header) {
  const size_t end = value.find(')');
  if (!absl::StartsWith(value, "(") || end == absl::string_view::npos) {
    return Malformed("it has no shape");
  }
  for (const absl::string_view axis :
       absl::StrSplit(value.substr(1, end - 1), ',', absl::SkipWhitespace())) {
    int64_t extent = 0;
    if (!absl::SimpleAtoi(axis, &extent) || extent < 0) {
      return Malformed("its shape has the extent " + Quote(std::string(axis)));
    }
    header.shape.push_back(extent);
  }
  if (header.shape.size() <= kMaxRank) return absl::OkStatus();
  return Malformed(absl::StrCat("it has ", header.shape.size(), " axes; the limit is ", kMaxRank));
}

// Leaves only the elements in `file`.
absl::StatusOr<Header> TakeHeader(std::string& file) {
  if (!file.starts_with(kMagic)) return Malformed("it does not start with NumPy's magic string");
  constexpr size_t kLengthAt = 8;
  if (file.size() < kLengthAt + 4) return Malformed("it ends within its header");
  const int version = static_cast<unsigned char>(file[kMagic.size()]);
  if (version < 1 || version > 3) {
    return Malformed(absl::StrCat("its format version is ", version, ", not 1, 2 or 3"));
  }
  const size_t start = kLengthAt + (version == 1 ? 2 : 4);
  uint32_t length = 0;
  std::memcpy(&length, &file[kLengthAt], start - kLengthAt);
  if (length > file.size() - start) return Malformed("it ends within its header");

  const absl::string_view dictionary(&file[start], length);
  Header header;
  RETURN_IF_ERROR(ParseType(ValueOf(dictionary, "descr"), header));
  RETURN_IF_ERROR(ParseShape(ValueOf(dictionary, "shape"), header));
  const absl::string_view order = ValueOf(dictionary, "fortran_order");
  header.column_major = absl::StartsWith(order, "True");
  if (!header.column_major && !absl::StartsWith(order, "False")) {
    return Malformed("it has no fortran_order");
  }
  file.erase(0, start + length);
  return header;
}

std::optional<uint64_t> SizeInBytes(const Header& header) {
  if (std::ranges::count(header.shape, 0) > 0) return 0;
  uint64_t size = SizeOf(header.type);
  for (const int64_t extent : header.shape) {
    if (__builtin_mul_overflow(size, extent, &size)) return std::nullopt;
  }
  return size;
}

std::string ToRowMajor(const std::string& data, const std::vector<int64_t>& shape, size_t width) {
  std::string result(data.size(), '\0');
  for (size_t element = 0; element < data.size() / width; ++element) {
    size_t rest = element;
    size_t target = 0;
    for (const int64_t extent : shape) {
      target = target * extent + rest % extent;
      rest /= extent;
    }
    std::memcpy(&result[target * width], &data[element * width], width);
  }
  return result;
}

}  // namespace

absl::StatusOr<client::Tensor> ParseNpy(std::string file) {
  ASSIGN_OR_RETURN(Header header, TakeHeader(file));
  if (const std::optional<uint64_t> size = SizeInBytes(header); size != file.size()) {
    return Malformed(absl::StrCat(FormatTensorType(header.type, header.shape), " takes ",
                                  size ? absl::StrCat(*size) : "over 2^64", " bytes, but it has ",
                                  file.size()));
  }
  const size_t width = SizeOf(header.type);
  if (header.big_endian) {
    for (auto element = file.begin(); element != file.end(); element += width) {
      std::reverse(element, element + width);
    }
  }
  if (header.column_major) file = ToRowMajor(file, header.shape, width);
  return client::Tensor{.type = static_cast<client::DataType>(header.type),
                        .shape = std::move(header.shape),
                        .data = std::move(file)};
}

absl::StatusOr<std::string> NpyHeader(const client::Tensor& tensor) {
  const size_t index = static_cast<size_t>(tensor.type) - 1;
  if (index >= kTypeCodes.size()) {
    return absl::UnimplementedError(absl::StrCat("data type ", index + 1, " has no .npy form"));
  }
  const std::string code(kTypeCodes[index]);
  std::string dictionary = absl::StrCat(
      "{'descr': '", code.ends_with('1') ? "|" : "<", code, "', 'fortran_order': False, 'shape': (",
      absl::StrJoin(tensor.shape, ", "), tensor.shape.size() == 1 ? "," : "", "), }");
  // The elements start at a multiple of 64 bytes, after a newline.
  std::string header(kMagic);
  dictionary.append(63 - (header.size() + 4 + dictionary.size()) % 64, ' ') += '\n';
  header += {1, 0, static_cast<char>(dictionary.size()), static_cast<char>(dictionary.size() >> 8)};
  return header + dictionary;
}

}  // namespace shunter::cli
