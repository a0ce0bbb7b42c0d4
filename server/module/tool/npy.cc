#include "server/module/tool/npy.h"

#include <cstring>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "server/module/invalid.h"

namespace shunter::module {
namespace {

// The text between `before` and `after`.
absl::StatusOr<std::string> Between(const std::string& header, const std::string& before,
                                    char after) {
  const size_t start = header.find(before);
  const size_t end = start == std::string::npos ? start : header.find(after, start + before.size());
  if (end == std::string::npos) {
    return Invalid("the .npy header does not describe an array of plain numbers: ", Quote(header));
  }
  return header.substr(start + before.size(), end - start - before.size());
}

// `header` is a Python dictionary: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
absl::StatusOr<uint64_t> SizeOfElements(std::string_view text, std::string& type_name) {
  const std::string header =
      absl::StrReplaceAll(std::string(text), {{" ", ""}, {"\n", ""}, {"\"", "'"}, {"}", ",}"}});
  ASSIGN_OR_RETURN(const std::string type, Between(header, "'descr':'", '\''));
  ASSIGN_OR_RETURN(const std::string fortran, Between(header, "'fortran_order':", ','));
  ASSIGN_OR_RETURN(const std::string shape, Between(header, "'shape':(", ')'));
  uint64_t size = 0;
  // NumPy saves bfloat16, which it does not know, as the opaque type "V2".
  if (type.size() < 3 || std::string_view("biufcV").find(type[1]) == std::string_view::npos ||
      !absl::SimpleAtoi(type.substr(2), &size)) {
    return Invalid("the array's type ", Quote(type), " is not a plain number");
  }
  if (type.front() == '>' && size > 1) {
    return Invalid("the array is big-endian; save array.astype(\"<", type.substr(1, 1), size,
                   "\")");
  }
  if (size > 1 && type[1] != 'V') type_name = absl::StrCat(type.substr(1, 1), 8 * size);
  if (fortran != "False") {
    return Invalid("the array is in Fortran order; save numpy.ascontiguousarray(array)");
  }
  for (const absl::string_view axis : absl::StrSplit(shape, ',', absl::SkipEmpty())) {
    uint64_t extent = 0;
    if (!absl::SimpleAtoi(axis, &extent) || __builtin_mul_overflow(size, extent, &size)) {
      return Invalid("the array's shape ", Quote(shape), " is not valid");
    }
  }
  return size;
}

}  // namespace

absl::StatusOr<NpyArray> ReadNpy(std::span<const std::byte> file) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  if (!text.starts_with("\x93NUMPY") || text.size() < 12) {
    return Invalid("not a .npy file: it starts with ", Quote(text.substr(0, 8)));
  }
  const int version = static_cast<unsigned char>(text[6]);
  if (version < 1 || version > 3) return Invalid(".npy version ", version, " is not 1, 2 or 3");
  const size_t start = version == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, text.data() + 8, start - 8);
  if (length > text.size() - start) return Invalid("the .npy file is truncated within its header");
  std::string type;
  ASSIGN_OR_RETURN(const uint64_t size, SizeOfElements(text.substr(start, length), type));
  const std::span<const std::byte> elements = file.subspan(start + length);
  if (elements.size() != size) {
    return Invalid("the .npy file has ", elements.size(),
                   " bytes of elements, and its header says ", size);
  }
  return NpyArray{type, elements};
}

}  // namespace shunter::module
