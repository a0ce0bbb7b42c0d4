#include "backends/cpu/bf16_product.h"

#include <oneapi/dnnl/dnnl.hpp>
#include <optional>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "backends/cpu/one_thread.h"

namespace shunter::cpu {
namespace {

using Description = dnnl::memory::desc;

bool HasBf16Instructions([[maybe_unused]] Level level) {
#if defined(__x86_64__)
  return level == Level::kV4 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// Nothing for lines that overlap, and for a vector, whose strides oneDNN could read either way.
std::optional<Description> Describe(const Matrix<Bf16>& matrix) {
  const bool row_major = matrix.column_stride == 1 && matrix.row_stride >= matrix.columns;
  const bool column_major = matrix.row_stride == 1 && matrix.column_stride >= matrix.rows;
  if (matrix.rows == 0 || matrix.columns == 0 || row_major == column_major) return std::nullopt;
  return Description({matrix.rows, matrix.columns}, dnnl::memory::data_type::bf16,
                     {matrix.row_stride, matrix.column_stride});
}

}  // namespace

struct Bf16Products::Product {
  dnnl::engine engine;
  dnnl::matmul::primitive_desc choice;
  dnnl::matmul primitive;
};

void Bf16Products::Prepare(const Matrix<Bf16>& a, const Matrix<Bf16>& b) {
  if (!HasBf16Instructions(level_) || Has(a, b)) return;
  KeepOneDnnOnThisThread();
  try {
    const std::optional<Description> left = Describe(a);
    const std::optional<Description> right = Describe(b);
    if (!left || !right) return;
    const Description sums({a.rows, b.columns}, dnnl::memory::data_type::f32,
                           dnnl::memory::format_tag::ab);
    const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
    // With scratch of its own a primitive could not run on two threads at once.
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul::primitive_desc choice(engine, *left, *right, sums, attributes);
#else
    const dnnl::matmul::primitive_desc choice({*left, *right, sums}, attributes, engine);
#endif
    if (std::string_view(choice.impl_info_str()).starts_with("ref")) return;
    products_[{a.rows, b.columns}] =
        std::make_shared<Product>(Product{engine, choice, dnnl::matmul(choice)});
  } catch (const dnnl::error&) {
    // The caller converts the tile to f32 instead.
    return;
  }
}

absl::Status Bf16Products::Multiply(const Matrix<Bf16>& a, const Matrix<Bf16>& b,
                                    float* sums) const {
  const auto& [engine, choice, primitive] = *products_.at({a.rows, b.columns});
  KeepOneDnnOnThisThread();
  try {
    dnnl::stream stream(engine);
    primitive.execute(
        stream, {{DNNL_ARG_SRC, {choice.src_desc(), engine, const_cast<Bf16*>(a.data)}},
                 {DNNL_ARG_WEIGHTS, {choice.weights_desc(), engine, const_cast<Bf16*>(b.data)}},
                 {DNNL_ARG_DST, {choice.dst_desc(), engine, sums}},
                 {DNNL_ARG_SCRATCHPAD, {choice.scratchpad_desc(), engine}}});
    stream.wait();
  } catch (const dnnl::error& error) {
    return absl::InternalError(absl::StrCat("oneDNN's matmul failed: ", error.what()));
  }
  return absl::OkStatus();
}

}  // namespace shunter::cpu
