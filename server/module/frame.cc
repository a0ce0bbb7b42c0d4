#include "server/module/frame.h"

#include <algorithm>

#include "base/status.h"
#include "server/module/expression.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"

namespace shunter::module {

Frame::Frame(const Module& module, std::vector<std::string> names, Shape values, const Frame* outer)
    : module_(module), outer_(outer), names_(std::move(names)), values_(std::move(values)) {
  if (outer == nullptr) return;
  // These come last, since they include variables that are out of scope, whose names are free.
  names_.insert(names_.end(), outer->names_.begin(), outer->names_.end());
  values_.insert(values_.end(), outer->values_.begin(), outer->values_.end());
}

absl::StatusOr<int64_t> Frame::Evaluate(const char* what, const std::string& text, int64_t least,
                                        int64_t most) {
  const auto [known, added] = known_.try_emplace(text, 0);
  if (added && !text.empty()) {
    ASSIGN_OR_RETURN(const Expression expression, Expression::Parse(text, names_));
    ASSIGN_OR_RETURN(known->second, expression.Evaluate(values_));
  }
  const int64_t value = known->second;
  if (value >= least && value <= most) return value;
  return Invalid(what, " ", Quote(text), " is ", value, ", expected ", least, " to ", most);
}

absl::StatusOr<uint64_t> Frame::SizeOfScratch(const v1::Scratch& scratch) {
  const absl::StatusOr<int64_t> size = Evaluate("size", scratch.size(), 0, kMaxBytes);
  if (!size.ok()) return WithContext(size.status(), "scratch " + Quote(scratch.name()));
  return *size;
}

hal::Range Frame::WholeBuffer(const std::string& name) const {
  if (const auto found = buffers_.find(name); found != buffers_.end()) return found->second;
  if (outer_ != nullptr) return outer_->WholeBuffer(name);
  const uint32_t weight = *module_.FindWeight(name);
  return {hal::Range::Space::kWeight, weight, 0,
          module_.manifest().weights(static_cast<int>(weight)).data().size()};
}

absl::StatusOr<hal::Range> Frame::Slice(const std::string& buffer, uint64_t offset,
                                        uint64_t size) const {
  hal::Range range = WholeBuffer(buffer);
  if (offset + size > range.size) {
    if (size != 0) {
      return Invalid(size, " bytes at offset ", offset, " are out of range: ", Quote(buffer),
                     " has ", range.size);
    }
    // A fixed offset into a tensor is past its end when the tensor is empty.
    offset = 0;
  }
  range.offset += offset;
  range.size = size;
  return range;
}

absl::StatusOr<hal::Range> Frame::PlanRange(const v1::Range& range) {
  ASSIGN_OR_RETURN(const uint64_t offset, Evaluate("offset", range.offset(), 0, kMaxBytes));
  if (!range.size().empty()) {
    ASSIGN_OR_RETURN(const uint64_t size, Evaluate("size", range.size(), 0, kMaxBytes));
    return Slice(range.buffer(), offset, size);
  }
  const uint64_t whole = WholeBuffer(range.buffer()).size;
  if (offset > whole && whole != 0) {
    return Invalid("offset ", offset, " is out of range: ", Quote(range.buffer()), " has ", whole,
                   " bytes");
  }
  return Slice(range.buffer(), offset, whole - std::min(offset, whole));
}

absl::StatusOr<hal::View> Frame::PlanView(const v1::View& declared) {
  hal::View view = {.type = static_cast<DataType>(declared.type())};
  for (const std::string& text : declared.shape()) {
    ASSIGN_OR_RETURN(view.shape.emplace_back(), Evaluate("extent", text, 0, kMaxBytes));
  }
  ASSIGN_OR_RETURN(const uint64_t dense_size, DenseSize(view.type, view.shape));
  for (const std::string& text : declared.strides()) {
    ASSIGN_OR_RETURN(view.strides.emplace_back(), Evaluate("stride", text, 0, kMaxBytes));
  }
  if (view.strides.empty() && !view.shape.empty()) {
    view.strides.assign(view.shape.size(), 1);
    for (size_t axis = view.shape.size() - 1; axis > 0; --axis) {
      view.strides[axis - 1] = view.strides[axis] * std::max<int64_t>(view.shape[axis], 1);
    }
  }
  const int64_t element = SizeOf(view.type);
  int64_t size = dense_size == 0 ? 0 : element;
  for (size_t axis = 0; dense_size != 0 && axis < view.shape.size(); ++axis) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(view.strides[axis] * element, view.shape[axis] - 1, &reach) ||
        reach > kMaxBytes) {
      return Invalid(view.shape[axis], " elements at stride ", view.strides[axis],
                     " overflow the size limit of ", FormatBytes(kMaxBytes));
    }
    size += reach;
  }
  ASSIGN_OR_RETURN(const int64_t offset, Evaluate("offset", declared.offset(), 0, kMaxBytes));
  if (offset % element != 0) {
    return Invalid("offset ", offset, " is not a multiple of the element size, ", element);
  }
  ASSIGN_OR_RETURN(view.range, Slice(declared.buffer(), offset, size));
  return view;
}

absl::StatusOr<hal::Argument> Frame::PlanArgument(const v1::Argument& argument) {
  switch (argument.value_case()) {
    case v1::Argument::kRead:
    case v1::Argument::kWrite: {
      const bool written = argument.has_write();
      ASSIGN_OR_RETURN(const hal::Range range,
                       PlanRange(written ? argument.write() : argument.read()));
      ASSIGN_OR_RETURN(const uint64_t tile, Evaluate("tile", argument.tile(), 0, kMaxBytes));
      return hal::Argument(hal::BufferArgument{range, written, tile});
    }
    case v1::Argument::kI32: {
      ASSIGN_OR_RETURN(const int64_t value, Evaluate("i32", argument.i32(), INT32_MIN, INT32_MAX));
      return hal::Argument(static_cast<int32_t>(value));
    }
    case v1::Argument::kI64: {
      ASSIGN_OR_RETURN(const int64_t value, Evaluate("i64", argument.i64(), INT64_MIN, INT64_MAX));
      return hal::Argument(value);
    }
    case v1::Argument::kF32:
      return hal::Argument(argument.f32());
    case v1::Argument::kF64:
      return hal::Argument(argument.f64());
    default:
      return hal::Argument(nullptr);
  }
}

}  // namespace shunter::module
