#include "server/api/kserve/classification.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/status.h"
#include "base/string_tensor.h"
#include "server/api/kserve/elements.h"
#include "server/control/limits.h"

namespace shunter::api::kserve {
namespace {

// A tie goes to the lower index, and NaN ranks last.
template <typename Element>
bool RanksHigher(std::string_view row, size_t left, size_t right) {
  const auto a = LoadElement<Element>(row, left);
  const auto b = LoadElement<Element>(row, right);
  if constexpr (!std::is_integral_v<Element>) {
    if (std::isnan(a) != std::isnan(b)) return std::isnan(b);
  }
  return a > b || (!(b > a) && left < right);
}

// Not a template, so that the sort is compiled once.
void SortFirst(std::vector<size_t>& order, size_t count,
               absl::FunctionRef<bool(size_t, size_t)> higher) {
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(), higher);
}

}  // namespace

absl::Status Classify(v1::Tensor& tensor, uint64_t count, bool batched,
                      std::span<const std::string> labels) {
  batched = batched && tensor.shape_size() > 0;
  const int64_t rows = batched ? tensor.shape(0) : 1;
  const std::string_view data = tensor.data();
  const size_t row_bytes = rows > 0 ? data.size() / rows : 0;
  std::string classes;
  const auto classify = [&]<typename Element>(Element) {
    std::vector<size_t> order(row_bytes / sizeof(Element));
    count = std::min<uint64_t>(count, order.size());
    for (int64_t number = 0; number < rows && count > 0; ++number) {
      const std::string_view row = data.substr(number * row_bytes, row_bytes);
      SortFirst(order, count,
                [row](size_t a, size_t b) { return RanksHigher<Element>(row, a, b); });
      for (const size_t index : std::span(order).first(count)) {
        std::string text =
            std::to_string(LoadElement<Element>(row, index)) + ":" + std::to_string(index);
        if (index < labels.size()) text.append(":").append(labels[index]);
        AppendElement(classes, text);
        if (classes.size() > control::kMaxInvokeOutputBytes) {
          return absl::ResourceExhaustedError("the classes take more than the limit of " +
                                              FormatBytes(control::kMaxInvokeOutputBytes));
        }
      }
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(WithContext(VisitElementType(static_cast<DataType>(tensor.type()), classify),
                              "classification"));
  tensor.set_type(static_cast<v1::DataType>(DataType::kString));
  tensor.clear_shape();
  if (batched) tensor.add_shape(rows);
  tensor.add_shape(static_cast<int64_t>(count));
  tensor.set_data(std::move(classes));
  return absl::OkStatus();
}

}  // namespace shunter::api::kserve
