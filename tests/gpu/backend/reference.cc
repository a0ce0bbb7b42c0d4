#include "tests/gpu/backend/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backends/cuda/operands.h"

namespace shunter::cuda {
namespace {

template <typename Value>
Value Load(const std::byte* place) {
  Value value;
  std::memcpy(&value, place, sizeof(value));
  return value;
}

void Store(std::byte* place, auto value) { std::memcpy(place, &value, sizeof(value)); }

// Visits every index of `shape` in row-major order.
void ForEach(const Shape& shape, const auto& visit) {
  if (std::ranges::count(shape, 0) > 0) return;
  Shape index(shape.size());
  for (size_t axis = 1; axis > 0;) {
    visit(index);
    for (axis = shape.size(); axis > 0 && ++index[axis - 1] == shape[axis - 1]; --axis) {
      index[axis - 1] = 0;
    }
  }
}

int64_t OffsetOf(const hal::View& view, const Shape& index) {
  return std::inner_product(index.begin(), index.end(), view.strides.begin(), int64_t{0});
}

// Widened once, since each element is read many times.
struct Wide {
  explicit Wide(const HostTensor& tensor) : strides(tensor.view.strides) {
    values.resize(tensor.view.range.size / SizeOf(tensor.view.type));
    for (size_t offset = 0; offset < values.size(); ++offset) values[offset] = tensor.Get(offset);
  }

  Shape strides;
  std::vector<double> values;
};

double Finish(double sum, const HostOperands& operands, const Shape& index, int64_t channel,
              hal::Activation activation) {
  if (operands[kBias]) sum += operands[kBias]->Get(channel);
  if (operands[kExtra]) sum += operands[kExtra]->Get(OffsetOf(operands[kExtra]->view, index));
  switch (activation) {
    case hal::Activation::kRelu:
      return std::max(sum, 0.0);
    case hal::Activation::kGelu:
      return sum * std::erfc(-sum / std::numbers::sqrt2) / 2;
    case hal::Activation::kGeluTanh:
      return sum / 2 *
             (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (sum + 0.044715 * sum * sum * sum)));
    default:
      return sum;
  }
}

double Dot(const Wide& a, int64_t a_start, size_t a_axis, const Wide& b, int64_t b_start,
           size_t b_axis, int64_t count) {
  const int64_t a_stride = a.strides[a_axis];
  const int64_t b_stride = b.strides[b_axis];
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    sum += a.values[a_start + i * a_stride] * b.values[b_start + i * b_stride];
  }
  return sum;
}

// A few units in the last place, relative to the largest result.
double ToleranceOf(DataType type) {
  if (type == DataType::kF16) return 2e-3;
  if (type == DataType::kBf16) return 1.6e-2;
  return type == DataType::kF32 ? 1e-5 : 1e-12;
}

}  // namespace

double HostTensor::Get(int64_t offset) const {
  const std::byte* place = &bytes[view.range.offset + offset * SizeOf(view.type)];
  if (view.type == DataType::kF16) return Load<_Float16>(place);
  if (view.type == DataType::kBf16) return std::bit_cast<float>(Load<uint16_t>(place) * 65536U);
  return view.type == DataType::kF32 ? Load<float>(place) : Load<double>(place);
}

void HostTensor::Set(int64_t offset, double value) {
  std::byte* place = &bytes[view.range.offset + offset * SizeOf(view.type)];
  const auto single = static_cast<float>(value);
  if (view.type == DataType::kF16) Store(place, static_cast<_Float16>(single));
  if (view.type == DataType::kBf16) Store(place, std::bit_cast<std::array<uint16_t, 2>>(single)[1]);
  if (view.type == DataType::kF32) Store(place, single);
  if (view.type == DataType::kF64) Store(place, value);
}

HostTensor RandomTensor(DataType type, const Layout& layout, double deviation, uint64_t seed) {
  const size_t rank = layout.shape.size();
  HostTensor tensor = {{.type = type, .shape = layout.shape, .strides = Shape(rank)}};
  int64_t stride = 1;
  int64_t count = 1;
  for (size_t place = rank; place-- > 0;) {
    const size_t axis = layout.order.empty() ? place : layout.order[place];
    tensor.view.strides[axis] = stride;
    count += (layout.shape[axis] - 1) * stride;
    stride = stride * layout.shape[axis] + (place + 1 == rank ? layout.gap : 0);
  }
  if (std::ranges::count(layout.shape, 0) > 0) count = 0;
  tensor.view.range.offset = layout.offset * SizeOf(type);
  tensor.view.range.size = count * SizeOf(type);
  tensor.bytes.resize(tensor.view.range.offset + tensor.view.range.size);
  std::mt19937_64 random(seed);
  std::normal_distribution<double> normal(0, deviation);
  for (int64_t offset = -layout.offset; offset < count; ++offset)
    tensor.Set(offset, normal(random));
  return tensor;
}

std::vector<double> Reference(const hal::Gemm& call, const HostOperands& operands) {
  const Wide a(*operands[kLeft]);
  const Wide b(*operands[kRight]);
  std::vector<double> result;
  ForEach(call.out.shape, [&](const Shape& at) {
    const double sum = Dot(a, at[0] * a.strides[0] + at[1] * a.strides[1], 2, b,
                           at[0] * b.strides[0] + at[2] * b.strides[2], 1, call.a.shape[2]);
    result.push_back(Finish(call.alpha * sum, operands, at, at[2], call.activation));
  });
  return result;
}

std::vector<double> Reference(const hal::Convolution& call, const HostOperands& operands) {
  const Wide input(*operands[kLeft]);
  const Wide filter(*operands[kRight]);
  const Shape window(call.filter.shape.begin() + 2, call.filter.shape.end());
  const int64_t channels = call.filter.shape[1];
  std::vector<double> result;
  ForEach(call.out.shape, [&](const Shape& at) {
    const int64_t group = at[1] / (call.out.shape[1] / call.groups);
    double sum = 0;
    ForEach(window, [&](const Shape& tap) {
      int64_t pixel = at[0] * input.strides[0] + group * channels * input.strides[1];
      int64_t weight = at[1] * filter.strides[0];
      for (size_t axis = 0; axis < tap.size(); ++axis) {
        const int64_t place =
            at[2 + axis] * call.stride[axis] + tap[axis] * call.dilation[axis] - call.padding[axis];
        if (place < 0 || place >= call.input.shape[2 + axis]) return;
        pixel += place * input.strides[2 + axis];
        weight += tap[axis] * filter.strides[2 + axis];
      }
      sum += Dot(input, pixel, 1, filter, weight, 1, channels);
    });
    result.push_back(Finish(sum, operands, at, at[1], call.activation));
  });
  return result;
}

std::vector<double> Reference(const hal::Attention& call, const HostOperands& operands) {
  const Wide query(*operands[kLeft]);
  const Wide key(*operands[kRight]);
  const Wide value(*operands[kExtra]);
  const Shape& out = call.out.shape;
  std::vector<double> result;
  ForEach({out[0], out[1], out[2]}, [&](const Shape& at) {
    const int64_t head = at[1] / (out[1] / call.key.shape[1]);
    const int64_t keys = std::min(call.key.shape[2], call.causal ? at[2] + 1 : INT64_MAX);
    std::vector<double> row(out[3]);
    double total = 0;
    for (int64_t index = 0; index < keys; ++index) {
      double score =
          call.scale * Dot(query, OffsetOf(call.query, at), 3, key,
                           OffsetOf(call.key, {at[0], head, index}), 3, call.query.shape[3]);
      if (call.bias) score += operands[kBias]->Get(OffsetOf(*call.bias, at) + index);
      const double weight = std::exp(score);
      const int64_t start = OffsetOf(call.value, {at[0], head, index});
      total += weight;
      for (int64_t i = 0; i < out[3]; ++i) row[i] += weight * value.values[start + i];
    }
    for (double sum : row) result.push_back(total == 0 ? 0 : sum / total);
  });
  return result;
}

std::string Difference(const HostTensor& before, const HostTensor& after,
                       const std::vector<double>& expected) {
  double largest = 0;
  for (double value : expected) largest = std::max(largest, std::abs(value));
  const double tolerance = ToleranceOf(after.view.type) * largest;
  std::vector<std::byte> gaps = after.bytes;
  const uint64_t size = SizeOf(after.view.type);
  size_t next = 0;
  size_t wrong = 0;
  std::string first;
  ForEach(after.view.shape, [&](const Shape& index) {
    const int64_t offset = OffsetOf(after.view, index);
    const double got = after.Get(offset);
    if (!(std::abs(got - expected[next]) <= tolerance) && wrong++ == 0) {
      first = absl::StrCat("[", absl::StrJoin(index, ","), "] is ", got, ", not ", expected[next]);
    }
    ++next;
    const uint64_t place = after.view.range.offset + offset * size;
    std::memcpy(&gaps[place], &before.bytes[place], size);
  });
  if (wrong > 0) return absl::StrCat(wrong, " of ", next, " elements are wrong; ", first);
  return gaps == before.bytes ? "" : "bytes outside the view were written";
}

}  // namespace shunter::cuda
