#include "backends/cuda/kernel.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backends/cuda/kernel_forms.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

constexpr Extent kSingle = {1, 1, 1};
constexpr uint64_t kPortableCluster = 8;
constexpr uint64_t kLargestCluster = 16;

// Callers bound the axes first.
uint64_t Volume(const Extent& extent) { return uint64_t{extent[0]} * extent[1] * extent[2]; }

template <typename Axes>
std::string FormatAxes(const Axes& axes) {
  return absl::StrJoin(axes, "x");
}

bool Within(const Extent& extent, const std::array<int, 3>& limits) {
  return std::ranges::equal(extent, limits,
                            [](int64_t axis, int64_t limit) { return axis > 0 && axis <= limit; });
}

absl::StatusOr<int> Attribute(CUfunction function, int attribute) {
  int value = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuFuncGetAttribute, &value,
                            static_cast<CUfunction_attribute>(attribute), function));
  return value;
}

// A CUlaunchConfig and the attributes that it points to.
class LaunchConfig {
 public:
  LaunchConfig(const Function& function, const Extent& grid, const Target& target)
      : config_{grid[0],
                grid[1],
                grid[2],
                function.block[0],
                function.block[1],
                function.block[2],
                function.shared_bytes,
                target.stream,
                attributes_.data(),
                0} {
    if (function.cluster != kSingle) {
      Add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {
          function.cluster[0], function.cluster[1], function.cluster[2]};
    }
    if (function.cooperative) {
      Add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
    } else if (function.programmatic && target.overlap) {
      Add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const CUlaunchConfig* get() const { return &config_; }

 private:
  CUlaunchAttributeValue& Add(CUlaunchAttributeID id) {
    CUlaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.value;
  }

  std::array<CUlaunchAttribute, 2> attributes_ = {};
  CUlaunchConfig config_;
};

// The driver gives no count: it refuses the index after the last.
std::vector<size_t> ParameterSizes(CUfunction function) {
  std::vector<size_t> sizes;
  size_t offset = 0;
  size_t size = 0;
  while (Cu().cuFuncGetParamInfo(function, sizes.size(), &offset, &size) == CUDA_SUCCESS) {
    sizes.push_back(size);
  }
  return sizes;
}

}  // namespace

absl::Status Function::Launch(const Extent& grid, void** arguments, const Target& target) const {
  return CUDA_CALL(cuLaunchKernelEx, LaunchConfig(*this, grid, target).get(), handle, arguments,
                   nullptr);
}

absl::StatusOr<Module> LoadModule(const void* image) {
  std::array<char, 1024> log = {};
  std::array options = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 2> values = {log.data(), reinterpret_cast<void*>(log.size() - 1)};
  CUmodule module = nullptr;
  absl::Status status =
      CUDA_CALL(cuModuleLoadDataEx, &module, image, options.size(), options.data(), values.data());
  if (status.ok()) return Module(module);
  if (absl::IsResourceExhausted(status)) return status;
  return absl::InvalidArgumentError(
      absl::StrCat(status.message(), log[0] != '\0' ? ": " + Quote(log.data()) : ""));
}

absl::StatusOr<CUfunction> FindFunction(const Card& card, CUmodule module,
                                        const std::string& symbol) {
  CUfunction function = nullptr;
  const CUresult result = Cu().cuModuleGetFunction(&function, module, symbol.c_str());
  if (result == CUDA_ERROR_NOT_FOUND) {
    return absl::InvalidArgumentError("the code has no function " + Quote(symbol));
  }
  RETURN_IF_ERROR(DriverStatus(result, "cuModuleGetFunction"));
  ASSIGN_OR_RETURN(const int fixed, Attribute(function, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES));
  RETURN_IF_ERROR(CUDA_CALL(cuFuncSetAttribute, function,
                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                            card.shared_bytes - fixed));
  return function;
}

absl::Status Kernel::CheckGrid(const Extent& grid) const {
  const auto refuse = [&](const auto&... reason) {
    return absl::InvalidArgumentError(
        absl::StrCat("kernel ", Quote(name_), ": a grid of ", FormatAxes(grid), " ", reason...));
  };
  if (!Within(grid, context_.card().max_grid)) {
    return refuse("exceeds the limit of ", FormatAxes(context_.card().max_grid));
  }
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    if (grid[axis] % function_.cluster[axis] != 0) {
      return refuse("is not a multiple of the cluster, ", FormatAxes(function_.cluster));
    }
  }
  if (function_.cooperative && Volume(grid) > resident_blocks_) {
    return refuse("is cooperative, but the GPU holds only ", resident_blocks_, " blocks at once");
  }
  return absl::OkStatus();
}

absl::Status Kernel::CheckBlock() const {
  ASSIGN_OR_RETURN(const uint64_t threads,
                   Attribute(function_.handle, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK));
  if (!Within(function_.block, context_.card().max_block) || Volume(function_.block) > threads) {
    return absl::InvalidArgumentError(
        absl::StrCat("a block of ", FormatAxes(function_.block), " exceeds the limit of ", threads,
                     " threads within ", FormatAxes(context_.card().max_block)));
  }
  ASSIGN_OR_RETURN(const uint64_t shared,
                   Attribute(function_.handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES));
  if (function_.shared_bytes > shared) {
    return absl::InvalidArgumentError(absl::StrCat(
        function_.shared_bytes, " bytes of shared memory exceed the limit of ", shared));
  }
  return absl::OkStatus();
}

absl::Status Kernel::SettleCluster() {
  Extent compiled = {};
  for (int axis = 0; axis < 3; ++axis) {
    ASSIGN_OR_RETURN(compiled[axis],
                     Attribute(function_.handle, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis));
  }
  Extent& cluster = function_.cluster;
  if (compiled[0] != 0) {
    if (cluster != kSingle && cluster != compiled) {
      return absl::InvalidArgumentError(absl::StrCat("the cluster is ", FormatAxes(cluster),
                                                     ", but the code requires ",
                                                     FormatAxes(compiled)));
    }
    cluster = compiled;
  }
  const int limit = context_.card().architecture >= 90 ? kLargestCluster : 1;
  if (!Within(cluster, {limit, limit, limit}) || Volume(cluster) > kLargestCluster) {
    return absl::InvalidArgumentError(absl::StrCat("a cluster of ", FormatAxes(cluster),
                                                   " exceeds the limit of ", limit, " blocks"));
  }
  if (Volume(cluster) <= kPortableCluster) return absl::OkStatus();
  return CUDA_CALL(cuFuncSetAttribute, function_.handle,
                   CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
}

absl::Status Kernel::CountResidentBlocks() {
  int count = 0;
  if (function_.cluster == kSingle) {
    RETURN_IF_ERROR(CUDA_CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, &count, function_.handle,
                              Volume(function_.block), function_.shared_bytes));
    resident_blocks_ = count * context_.card().multiprocessors;
  } else {
    RETURN_IF_ERROR(
        CUDA_CALL(cuOccupancyMaxActiveClusters, &count, function_.handle,
                  LaunchConfig(function_, function_.cluster, {.overlap = false}).get()));
    resident_blocks_ = count * Volume(function_.cluster);
  }
  if (resident_blocks_ > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the GPU cannot hold a cluster of ",
                                                 FormatAxes(function_.cluster), " blocks of ",
                                                 FormatAxes(function_.block), " threads"));
}

// Some demands, such as an exact block size, cannot be queried. A captured launch is checked
// against them without being run.
absl::Status Kernel::Rehearse() const {
  std::vector<std::byte> zeros(parameter_sizes_.empty() ? 0 : std::ranges::max(parameter_sizes_));
  std::vector<void*> arguments(parameter_sizes_.size(), zeros.data());
  ASSIGN_OR_RETURN(const Stream stream, CreateStream());
  const absl::StatusOr<Graph> graph = Capture(stream.get(), [&] {
    return function_.Launch(function_.cluster, arguments.data(), {.stream = stream.get()});
  });
  if (graph.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the code cannot be launched with a block of ",
                                                 FormatAxes(function_.block), ": ",
                                                 graph.status().message()));
}

absl::StatusOr<std::unique_ptr<Kernel>> KernelLoader::Load(const hal::KernelSource& source) {
  const int architecture = context_.card().architecture;
  absl::Status failure;
  for (const hal::KernelCode* code : RankForms(source, architecture)) {
    absl::StatusOr<std::unique_ptr<Kernel>> kernel = LoadForm(*code);
    if (kernel.ok()) {
      (*kernel)->name_ = source.name;
      return kernel;
    }
    failure.Update(kernel.status());
  }
  RETURN_IF_ERROR(WithContext(failure, "kernel " + Quote(source.name)));
  const std::string forms =
      absl::StrJoin(source.code, ", ", [](std::string* text, const hal::KernelCode& code) {
        text->append(Quote(code.architecture));
      });
  return absl::FailedPreconditionError(absl::StrCat("kernel ", Quote(source.name),
                                                    " has no form that runs on sm_", architecture,
                                                    "; it has ", forms.empty() ? "none" : forms));
}

absl::StatusOr<std::unique_ptr<Kernel>> KernelLoader::LoadForm(const hal::KernelCode& code) {
  auto kernel = std::make_unique<Kernel>(context_);
  ASSIGN_OR_RETURN(kernel->module_, ModuleOf(code));
  ASSIGN_OR_RETURN(CUfunction handle,
                   FindFunction(context_.card(), kernel->module_.get(), code.symbol));
  kernel->function_ = {
      .handle = handle,
      .block = code.block,
      .cluster = code.cluster,
      .shared_bytes = code.shared_bytes,
      .cooperative = code.cooperative,
      .programmatic = code.programmatic_launch && context_.card().architecture >= 90,
  };
  kernel->parameter_sizes_ = ParameterSizes(handle);
  RETURN_IF_ERROR(kernel->CheckBlock());
  RETURN_IF_ERROR(kernel->SettleCluster());
  RETURN_IF_ERROR(kernel->CountResidentBlocks());
  RETURN_IF_ERROR(kernel->Rehearse());
  return kernel;
}

absl::StatusOr<std::shared_ptr<CUmod_st>> KernelLoader::ModuleOf(const hal::KernelCode& code) {
  const std::pair<const void*, size_t> key(code.bytes.data(), code.bytes.size());
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
    if (std::shared_ptr<CUmod_st> module = modules_[key].lock()) return module;
  }
  if (code.format == hal::KernelCode::Format::kCubin) RETURN_IF_ERROR(CheckCubin(code.bytes));
  const std::string image(reinterpret_cast<const char*>(code.bytes.data()), code.bytes.size());
  ASSIGN_OR_RETURN(std::shared_ptr<CUmod_st> module, LoadModule(image.c_str()));
  const std::lock_guard lock(mutex_);
  modules_[key] = module;
  return module;
}

}  // namespace shunter::cuda
