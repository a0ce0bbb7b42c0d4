#include "backends/vulkan/pipelines.h"

#include <algorithm>
#include <functional>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/vulkan/special_values.h"
#include "base/file.h"
#include "base/log/log.h"
#include "kernels/vulkan/clamp_counts.h"

namespace shunter::vulkan {
namespace {

constexpr uint64_t kMostCacheBytes = 256 << 20;

// A driver checks whose data it is given, but takes the rest on trust. So the file's first line is
// a hash of the rest.
size_t Hash(std::string_view data) { return std::hash<std::string_view>()(data); }

std::string ReadCache(const std::filesystem::path& path) {
  const std::string contents = ReadFile(path, 2 * kMostCacheBytes).value_or("");
  const size_t line = contents.find('\n');
  if (line == std::string::npos) return "";
  std::string data = contents.substr(line + 1);
  if (contents.compare(0, line, absl::StrCat(Hash(data))) == 0) return data;
  log::Warning("the pipeline cache " + Quote(path.native()) + " is damaged, and is not used");
  return "";
}

}  // namespace

absl::StatusOr<std::unique_ptr<Pipelines>> Pipelines::Create(
    Context& context, const std::filesystem::path& directory) {
  auto pipelines = std::make_unique<Pipelines>(context);
  std::string data;
  if (!directory.empty()) {
    const VkPhysicalDeviceProperties& card = context.card().properties;
    pipelines->path_ = directory / absl::StrCat("vulkan-pipelines-", absl::Hex(card.vendorID), "-",
                                                absl::Hex(card.deviceID), "-",
                                                absl::Hex(card.driverVersion), ".bin");
    data = ReadCache(pipelines->path_);
  }
  if (!data.empty()) log::Debug("read the pipeline cache " + Quote(pipelines->path_.native()));
  pipelines->saved_hash_ = Hash(data);
  const VkPipelineCacheCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                          .initialDataSize = data.size(),
                                          .pInitialData = data.data()};
  const Api& api = context.api();
  ASSIGN_OR_RETURN(pipelines->cache_,
                   context.Create(api.vkCreatePipelineCache, api.vkDestroyPipelineCache, info,
                                  "create a pipeline cache"));
  return pipelines;
}

void Pipelines::Save() {
  if (path_.empty() || !compiled_.exchange(false)) return;
  const std::lock_guard lock(file_mutex_);
  const auto read = [&](size_t* size, char* data) {
    return context_.api().vkGetPipelineCacheData(context_.device(), cache_.get(), size, data);
  };
  size_t size = 0;
  if (read(&size, nullptr) != VK_SUCCESS) return;
  // Given too little room, a driver writes a smaller cache that is still valid.
  size = std::min<size_t>(size, kMostCacheBytes);
  std::string data(size, '\0');
  if (read(&size, data.data()) < VK_SUCCESS) return;
  data.resize(size);
  const size_t hash = Hash(data);
  if (std::exchange(saved_hash_, hash) == hash) return;
  std::error_code ignored;
  std::filesystem::create_directories(path_.parent_path(), ignored);
  if (const absl::Status status = WriteFileAtomically(path_, absl::StrCat(hash, "\n", data));
      !status.ok()) {
    log::Warning(absl::StrCat("cannot save the pipeline cache: ", status.message()));
  }
}

absl::StatusOr<std::unique_ptr<Kernel>> Pipelines::Load(const hal::KernelSource& source) {
  RETURN_IF_ERROR(context_.health());
  const hal::KernelCode* best = nullptr;
  absl::Status refusal;
  for (const hal::KernelCode& code : source.code) {
    if (const absl::Status status = context_.card().CheckCanRun(code); !status.ok()) {
      refusal.Update(status);
    } else if (best == nullptr || code.architecture > best->architecture) {
      best = &code;
    }
  }
  if (best == nullptr) refusal.Update(absl::FailedPreconditionError("it has no SPIR-V"));
  auto kernel = best != nullptr ? Compile(*best) : refusal;
  RETURN_IF_ERROR(WithContext(kernel.status(), "kernel " + Quote(source.name)));
  return kernel;
}

absl::StatusOr<const Kernel*> Pipelines::Gemm(DataType type) {
  const GemmType variant = type == DataType::kF16    ? GemmType::kF16
                           : type == DataType::kBf16 ? GemmType::kBf16
                           : type == DataType::kF32  ? GemmType::kF32
                                                     : GemmType::kF64;
  const std::lock_guard lock(built_in_mutex_);
  std::unique_ptr<Kernel>& kernel = gemms_.at(static_cast<size_t>(variant));
  if (kernel) return kernel.get();
  const hal::KernelCode code = {
      .architecture = "vulkan1.2",
      .bytes = std::as_bytes(GemmCode(variant)),
      .symbol = "main",
      .spirv = {
          .workgroup = {kGemmThreads, 1, 1},
          .shared_bytes = kGemmSharedNumbers * std::max<uint64_t>(SizeOf(type), sizeof(float)),
          .buffers = kGemmBuffers,
          .push_constant_bytes = sizeof(GemmConstants)}};
  RETURN_IF_ERROR(
      WithContext(context_.card().CheckCanRun(code), absl::StrCat("a gemm of ", NameOf(type))));
  ASSIGN_OR_RETURN(kernel, Compile(code));
  return kernel.get();
}

absl::StatusOr<const Kernel*> Pipelines::MatrixGemm(MatrixGemmLayout layout) {
  const std::lock_guard lock(built_in_mutex_);
  std::unique_ptr<Kernel>& kernel =
      matrix_gemms_.at((layout.a_by_terms ? 2 : 0) + (layout.b_by_terms ? 1 : 0));
  if (kernel) return kernel.get();
  const Words words = ToKhronosMatrices(MatrixGemmCode(layout));
  const hal::KernelCode code = {
      .bytes = std::as_bytes(std::span(words)),
      .symbol = "main",
      .spirv = {.buffers = kGemmBuffers, .push_constant_bytes = sizeof(GemmConstants)}};
  ASSIGN_OR_RETURN(kernel, Compile(code, kMatrixGemmSubgroup));
  return kernel.get();
}

absl::StatusOr<const Kernel*> Pipelines::Clamp() {
  const std::lock_guard lock(built_in_mutex_);
  if (clamp_) return clamp_.get();
  const hal::KernelCode code = {
      .bytes = std::as_bytes(ClampCode()),
      .symbol = "main",
      .spirv = {.buffers = kClampBuffers, .push_constant_bytes = sizeof(ClampConstants)}};
  ASSIGN_OR_RETURN(clamp_, Compile(code));
  return clamp_.get();
}

absl::StatusOr<std::unique_ptr<Kernel>> Pipelines::Compile(const hal::KernelCode& code,
                                                           uint32_t subgroup_size) {
  const Api& api = context_.api();
  auto kernel = std::make_unique<Kernel>();
  kernel->buffers = code.spirv.buffers;
  kernel->push_constant_bytes = code.spirv.push_constant_bytes;

  std::vector<VkDescriptorSetLayoutBinding> bindings(kernel->buffers);
  for (uint32_t i = 0; i < kernel->buffers; ++i) {
    bindings[i] = {i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT};
  }
  const VkDescriptorSetLayoutCreateInfo set = {
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
      .flags = VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR,
      .bindingCount = kernel->buffers,
      .pBindings = bindings.data()};
  ASSIGN_OR_RETURN(kernel->bindings,
                   context_.Create(api.vkCreateDescriptorSetLayout,
                                   api.vkDestroyDescriptorSetLayout, set, "lay out bindings"));

  VkDescriptorSetLayout set_layout = kernel->bindings.get();
  const VkPushConstantRange constants = {VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                         kernel->push_constant_bytes};
  const VkPipelineLayoutCreateInfo layout = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                             .setLayoutCount = 1,
                                             .pSetLayouts = &set_layout,
                                             .pushConstantRangeCount = constants.size > 0 ? 1U : 0U,
                                             .pPushConstantRanges = &constants};
  ASSIGN_OR_RETURN(kernel->layout,
                   context_.Create(api.vkCreatePipelineLayout, api.vkDestroyPipelineLayout, layout,
                                   "lay out a pipeline"));

  const Words exact = KeepSpecialValues(
      {reinterpret_cast<const uint32_t*>(code.bytes.data()), code.bytes.size() / sizeof(uint32_t)},
      context_.card().exact_float_widths);
  const VkShaderModuleCreateInfo words = {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                          .codeSize = exact.size() * sizeof(uint32_t),
                                          .pCode = exact.data()};
  ASSIGN_OR_RETURN(
      const Owned<VkShaderModule> shader,
      context_.Create(api.vkCreateShaderModule, api.vkDestroyShaderModule, words, "load the code"));
  VkComputePipelineCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = shader.get(),
                .pName = code.symbol.c_str()},
      .layout = kernel->layout.get()};
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups = {
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = subgroup_size};
  if (subgroup_size != 0) {
    info.stage.pNext = &subgroups;
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  VkPipeline pipeline = nullptr;
  RETURN_IF_ERROR(context_.Check(
      api.vkCreateComputePipelines(context_.device(), cache_.get(), 1, &info, nullptr, &pipeline),
      "compile the code"));
  kernel->pipeline = context_.Own(pipeline, api.vkDestroyPipeline);
  compiled_ = true;
  return kernel;
}

}  // namespace shunter::vulkan
