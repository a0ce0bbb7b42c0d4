#include "backends/vulkan/program.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "kernels/vulkan/clamp_counts.h"
#include "kernels/vulkan/gemm.h"

namespace shunter::vulkan {
namespace {

using Action = absl::StatusOr<decltype(Program::Step::action)>;
using Space = hal::Range::Space;

// Half of the passes that lavapipe allows. The rest is more than any activation takes.
constexpr int64_t kMostTermsIfLoopsAreCut = int64_t{kGemmDepth} << 15;

template <typename... Parts>
absl::Status Refuse(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

// A stride that does not fit is that of an axis with one element, and so is never used.
template <size_t kCount>
std::array<uint32_t, kCount> StridesOf(const hal::View& view) {
  std::array<uint32_t, kCount> strides = {};
  std::copy_n(view.strides.begin(), kCount, strides.begin());
  return strides;
}

// Whether the view is whole, aligned units of the matrix gemm's, which run along `axis`.
bool IsInUnits(const hal::View& view, size_t axis, const hal::Plan& plan) {
  const uint64_t bytes = kMatrixGemmUnit * SizeOf(view.type);
  const hal::Range& range = view.range;
  if (range.space == Space::kBinding && plan.bindings[range.index].alignment < bytes) return false;
  for (size_t other = 0; other < view.shape.size(); ++other) {
    if (other != axis && view.shape[other] > 1 && view.strides[other] % kMatrixGemmUnit != 0) {
      return false;
    }
  }
  return range.offset % bytes == 0 && view.strides[axis] == 1 &&
         view.shape[axis] % kMatrixGemmUnit == 0;
}

// Nothing if the matrix gemm cannot take these operands.
std::optional<MatrixGemmLayout> MatrixLayoutOf(const hal::Gemm& gemm, const hal::Plan& plan) {
  const MatrixGemmLayout layout = {IsInUnits(gemm.a, 2, plan), IsInUnits(gemm.b, 1, plan)};
  const bool fits = gemm.out.type == DataType::kF16 && gemm.a.shape[2] > 0 &&
                    (layout.a_by_terms || IsInUnits(gemm.a, 1, plan)) &&
                    (layout.b_by_terms || IsInUnits(gemm.b, 2, plan)) &&
                    IsInUnits(gemm.out, 2, plan) &&
                    (!gemm.bias || IsInUnits(*gemm.bias, 0, plan)) &&
                    (!gemm.addend || IsInUnits(*gemm.addend, 2, plan));
  return fits ? std::optional(layout) : std::nullopt;
}

struct Translator {
  Action operator()(const hal::Copy& copy) const { return copy; }
  Action operator()(const hal::Fill& fill) const { return fill; }
  Action operator()(const hal::Convolution&) const { return Refuse("there is no convolution"); }
  Action operator()(const hal::Attention&) const { return Refuse("there is no attention"); }

  Action operator()(const hal::Dispatch& dispatch) const {
    Launch launch = {static_cast<const Kernel*>(resources.kernels[dispatch.kernel]), dispatch.grid};
    for (size_t axis = 0; axis < 3; ++axis) {
      if (dispatch.grid[axis] <= limits.maxComputeWorkGroupCount[axis]) continue;
      return Refuse("grid axis ", axis, " is ", dispatch.grid[axis], "; the limit of ", card.name,
                    " is ", limits.maxComputeWorkGroupCount[axis]);
    }
    for (size_t i = 0; i < dispatch.arguments.size(); ++i) {
      const absl::Status status =
          std::visit([&](const auto& value) { return Add(value, launch); }, dispatch.arguments[i]);
      if (!status.ok()) return WithContext(status, absl::StrCat("argument ", i));
    }
    launch.constants.resize(launch.kernel->push_constant_bytes);
    return launch;
  }

  Action operator()(const hal::Gemm& gemm) const {
    const int64_t k = gemm.a.shape[2];
    if (const int64_t limit = card.cuts_loops_short ? kMostTermsIfLoopsAreCut : INT32_MAX;
        k > limit) {
      return Refuse("k is ", k, "; the limit of ", card.name, " is ", limit);
    }
    Launch launch = {.skewed = true};
    const auto layout = card.has_matrices() ? MatrixLayoutOf(gemm, plan) : std::nullopt;
    ASSIGN_OR_RETURN(launch.kernel,
                     layout ? pipelines.MatrixGemm(*layout) : pipelines.Gemm(gemm.out.type));
    const std::array<std::pair<const char*, const hal::View*>, kGemmBuffers> operands = {{
        {"a", &gemm.a},
        {"b", &gemm.b},
        {"out", &gemm.out},
        {"bias", gemm.bias ? &*gemm.bias : nullptr},
        {"addend", gemm.addend ? &*gemm.addend : nullptr},
    }};
    for (const auto& [role, view] : operands) {
      // The kernel does not touch an absent or empty operand, but something must be bound.
      const hal::Range& range = view && view->range.size > 0 ? view->range : gemm.out.range;
      RETURN_IF_ERROR(WithContext(CheckSize(range.size + MostSkewOf(range)), role));
      launch.buffers.push_back(range);
    }

    // `out` fits in a binding, so its extents fit in 32 bits, as do all offsets.
    const GemmConstants constants = {
        .batch = static_cast<uint32_t>(gemm.out.shape[0]),
        .m = static_cast<uint32_t>(gemm.out.shape[1]),
        .n = static_cast<uint32_t>(gemm.out.shape[2]),
        .k = static_cast<uint32_t>(k),
        .a_strides = StridesOf<3>(gemm.a),
        .b_strides = StridesOf<3>(gemm.b),
        .out_strides = StridesOf<2>(gemm.out),
        .addend_strides = StridesOf<2>(gemm.addend.value_or(gemm.out)),
        .has_bias = gemm.bias.has_value(),
        .has_addend = gemm.addend.has_value(),
        .activation = static_cast<uint32_t>(gemm.activation),
        .alpha = gemm.out.type == DataType::kF64
                     ? std::bit_cast<uint64_t>(gemm.alpha)
                     : std::bit_cast<uint32_t>(static_cast<float>(gemm.alpha))};
    const std::span bytes = std::as_bytes(std::span(&constants, 1));
    launch.constants.assign(bytes.begin(), bytes.end());
    const auto pieces = [](uint64_t count, uint64_t each) { return (count + each - 1) / each; };
    const uint32_t side = layout ? kMatrixGemmTile : kGemmTile;
    const uint64_t tiles = constants.batch * pieces(constants.m, side) * pieces(constants.n, side);
    // There are under 2^31, so as a square they fit the 65,535 that every device allows on an axis.
    launch.grid[1] = static_cast<uint32_t>(std::sqrt(tiles));
    launch.grid[0] = pieces(tiles, launch.grid[1]);
    return launch;
  }

  // Writes the grid of an indirect dispatch to `to`.
  absl::StatusOr<Launch> Clamp(const hal::Dispatch& dispatch, const hal::Range& to) const {
    ASSIGN_OR_RETURN(const Kernel* kernel, pipelines.Clamp());
    const ClampConstants constants = {
        .axes = static_cast<uint32_t>(dispatch.counts->size / sizeof(int32_t)),
        .most = dispatch.grid};
    const std::span bytes = std::as_bytes(std::span(&constants, 1));
    return Launch{.kernel = kernel,
                  .buffers = {*dispatch.counts, to},
                  .constants = {bytes.begin(), bytes.end()},
                  .skewed = true};
  }

  absl::Status Add(const hal::BufferArgument& buffer, Launch& launch) const {
    if (launch.buffers.size() == launch.kernel->buffers) return absl::OkStatus();
    const hal::Range& range = launch.buffers.emplace_back(buffer.range);
    if (range.size == 0) {
      if (card.has_null_descriptors()) return absl::OkStatus();
      return Refuse("it is null or empty, and ", card.name, " lacks the feature nullDescriptor");
    }
    const uint64_t alignment = limits.minStorageBufferOffsetAlignment;
    if (range.offset % alignment != 0) {
      return Refuse("its offset is not a multiple of ", alignment, ", which ", card.name, " needs");
    }
    if (MostSkewOf(range) != 0) {
      return Refuse("its tensor has an alignment of ", plan.bindings[range.index].alignment,
                    ", and ", card.name, " needs ", alignment);
    }
    return CheckSize(range.size);
  }

  absl::Status Add(std::nullptr_t, Launch& launch) const {
    return Add(hal::BufferArgument{}, launch);
  }

  template <typename Number>
  absl::Status Add(Number number, Launch& launch) const {
    const size_t offset = RoundUp(launch.constants.size(), sizeof number);
    launch.constants.resize(offset + sizeof number);
    std::memcpy(&launch.constants[offset], &number, sizeof number);
    return absl::OkStatus();
  }

  // How far past an aligned place the range may start, whatever is bound.
  uint64_t MostSkewOf(const hal::Range& range) const {
    const uint64_t needed = limits.minStorageBufferOffsetAlignment;
    const uint64_t promised =
        range.space == Space::kBinding ? plan.bindings[range.index].alignment : hal::kAlignment;
    const uint64_t step = std::min(promised, needed);
    return needed - step + range.offset % step;
  }

  absl::Status CheckSize(uint64_t size) const {
    if (size <= limits.maxStorageBufferRange) return absl::OkStatus();
    return Refuse("it spans ", size, " bytes; the limit of ", card.name, " is ",
                  limits.maxStorageBufferRange);
  }

  const hal::Plan& plan;
  const hal::Resources& resources;
  const Card& card;
  Pipelines& pipelines;
  const VkPhysicalDeviceLimits& limits = card.properties.limits;
};

struct Recorder {
  void operator()(const hal::Copy& copy) const { commands.Copy(Find(copy.from), Find(copy.to)); }
  void operator()(const hal::Fill& fill) const { commands.Fill(Find(fill.to), fill.byte); }

  void operator()(const Launch& launch) const {
    const Context& context = commands.context();
    const uint64_t alignment = context.card().properties.limits.minStorageBufferOffsetAlignment;
    absl::InlinedVector<std::byte, 128> constants(launch.constants.begin(), launch.constants.end());
    absl::InlinedVector<VkDescriptorBufferInfo, 8> buffers(launch.buffers.size());
    absl::InlinedVector<VkWriteDescriptorSet, 8> writes(launch.buffers.size());
    for (uint32_t i = 0; i < launch.buffers.size(); ++i) {
      buffers[i] = {.range = VK_WHOLE_SIZE};
      if (launch.buffers[i].size > 0) {
        const Region region = Find(launch.buffers[i]);
        const uint32_t skew = region.offset % alignment;
        buffers[i] = {region.buffer, region.offset - skew, region.size + skew};
        if (launch.skewed) std::memcpy(&constants[i * sizeof skew], &skew, sizeof skew);
      }
      writes[i] = {.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                   .dstBinding = i,
                   .descriptorCount = 1,
                   .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                   .pBufferInfo = &buffers[i]};
    }
    const Api& api = context.api();
    VkPipelineLayout layout = launch.kernel->layout.get();
    api.vkCmdBindPipeline(commands.handle(), VK_PIPELINE_BIND_POINT_COMPUTE,
                          launch.kernel->pipeline.get());
    if (!writes.empty()) {
      api.vkCmdPushDescriptorSetKHR(commands.handle(), VK_PIPELINE_BIND_POINT_COMPUTE, layout, 0,
                                    writes.size(), writes.data());
    }
    if (!constants.empty()) {
      api.vkCmdPushConstants(commands.handle(), layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                             constants.size(), constants.data());
    }
    if (launch.indirect) {
      const Region grid = Find(*launch.indirect);
      api.vkCmdDispatchIndirect(commands.handle(), grid.buffer, grid.offset);
    } else {
      api.vkCmdDispatch(commands.handle(), launch.grid[0], launch.grid[1], launch.grid[2]);
    }
  }

  Region Find(const hal::Range& range) const {
    if (range.size == 0) return {};
    const hal::Span whole = range.space == Space::kBinding  ? bindings[range.index]
                            : range.space == Space::kWeight ? hal::Span{weights[range.index]}
                                                            : hal::Span{scratch};
    return MemoryOf(whole).Part(whole.offset + range.offset, range.size);
  }

  const Commands& commands;
  std::span<const hal::Span> bindings;
  std::span<const hal::Memory* const> weights;
  const Memory* scratch;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Program>> Program::Translate(const hal::Plan& plan,
                                                            const hal::Resources& resources,
                                                            const Card& card, Pipelines& pipelines,
                                                            bool serial) {
  auto program = std::make_unique<Program>();
  program->parameters = plan.bindings;
  program->weights = resources.weights;
  program->scratch_size = plan.scratch_size;
  const Translator translator = {plan, resources, card, pipelines};
  // The first command since the last barrier.
  uint32_t open = 0;
  for (uint32_t i = 0; i < plan.commands.size(); ++i) {
    const hal::Command& command = plan.commands[i];
    Action action = std::visit(translator, command.operation);
    RETURN_IF_ERROR(WithContext(action.status(), command.label));
    bool barrier =
        serial || std::ranges::any_of(command.after, [&](uint32_t other) { return other >= open; });
    if (const auto* dispatch = std::get_if<hal::Dispatch>(&command.operation);
        dispatch != nullptr && dispatch->counts) {
      const hal::Range grid = {.offset = RoundUp(program->scratch_size, hal::kAlignment),
                               .size = sizeof(VkDispatchIndirectCommand)};
      program->scratch_size = grid.offset + grid.size;
      ASSIGN_OR_RETURN(Launch clamp, translator.Clamp(*dispatch, grid));
      // Always after a barrier, since its binding may cover bytes before the counts.
      program->steps.push_back({/*barrier=*/true, std::move(clamp)});
      std::get<Launch>(*action).indirect = grid;
      barrier = true;
    }
    if (barrier) open = i;
    program->steps.push_back({barrier, *std::move(action)});
  }
  return program;
}

void Program::Record(std::span<const hal::Span> bindings, const Memory* scratch,
                     const Commands& commands) const {
  const Recorder recorder = {commands, bindings, weights, scratch};
  for (const Step& step : steps) {
    if (step.barrier) commands.Barrier();
    std::visit(recorder, step.action);
  }
}

}  // namespace shunter::vulkan
