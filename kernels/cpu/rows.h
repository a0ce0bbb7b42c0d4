// Element-wise passes over one row. Element is F16, Bf16, float or double.
#pragma once

#include <cstdint>

#include "kernels/cpu/element.h"
#include "kernels/cpu/level.h"

namespace shunter::cpu {

enum class Activation { kIdentity, kRelu, kGelu, kGeluTanh };

template <typename Element>
struct Epilogue {
  double alpha = 1;
  // Either may be null.
  const Element* bias = nullptr;
  const Element* addend = nullptr;
  Activation activation = Activation::kIdentity;
};

template <typename Element>
struct Rows {
  static void Convert(Level level, const Element* from, Wide<Element>* to, int64_t count);

  // out = activation(alpha * sums + bias + addend). It overwrites `sums`. The addend may be `out`.
  static void Finish(Level level, Wide<Element>* sums, const Epilogue<Element>& epilogue,
                     Element* out, int64_t count);
};

}  // namespace shunter::cpu
