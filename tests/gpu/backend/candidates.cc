#include "tests/gpu/backend/candidates.h"

#include <future>

#include "backends/cuda/library_call.h"
#include "backends/cuda/memory.h"
#include "tests/support/status_matchers.h"

namespace shunter::cuda {
namespace {

// Shared by all tests, so that each kernel is compiled once.
struct Bench {
  std::unique_ptr<Context> context = Context::Open(0).value();
  hal::Budget budget{0};
  std::unique_ptr<Allocator> allocator = Allocator::Create(*context).value();
  Stream stream = CreateStream().value();
  Card card = context->card();
  Toolbox toolbox{card};
};

Bench& GetBench() {
  // Never destroyed: the driver may have shut down first.
  static Bench& bench = *std::make_unique<Bench>().release();
  bench.context->Bind();
  return bench;
}

bool IsLibrary(const std::string& family) { return family.starts_with("cu"); }

hal::Plan Bind(Trial& trial) {
  hal::Plan plan;
  Views views;
  for (uint32_t slot = 0; slot < kSlots; ++slot) {
    plan.bindings.push_back({.alignment = hal::kAlignment});
    if (!trial.operands[slot]) continue;
    const bool weight = slot == kRight && trial.constant;
    views[slot] = trial.operands[slot]->view;
    views[slot]->range.space = weight ? hal::Range::Space::kWeight : hal::Range::Space::kBinding;
    views[slot]->range.index = slot == kExtra && trial.in_place ? uint32_t{kOut} : slot;
  }
  const auto [left, right, extra, bias, out] = views;
  auto& operation = trial.command.operation;
  if (auto* call = std::get_if<hal::Gemm>(&operation)) {
    std::tie(call->a, call->b, call->addend, call->bias, call->out) =
        std::tie(*left, *right, extra, bias, *out);
  } else if (auto* call = std::get_if<hal::Convolution>(&operation)) {
    std::tie(call->input, call->filter, call->addend, call->bias, call->out) =
        std::tie(*left, *right, extra, bias, *out);
  } else if (auto* call = std::get_if<hal::Attention>(&operation)) {
    std::tie(call->query, call->key, call->value, call->bias, call->out) =
        std::tie(*left, *right, *extra, bias, *out);
  }
  return plan;
}

std::vector<double> Expected(const Trial& trial) {
  const auto& operation = trial.command.operation;
  if (const auto* call = std::get_if<hal::Gemm>(&operation))
    return Reference(*call, trial.operands);
  if (const auto* call = std::get_if<hal::Convolution>(&operation)) {
    return Reference(*call, trial.operands);
  }
  return Reference(std::get<hal::Attention>(operation), trial.operands);
}

// Each operand has an allocation of its exact size, so that a sanitizer sees any overreach.
absl::StatusOr<HostTensor> Run(Bench& bench, const Trial& trial, const Operator& action) {
  std::array<std::unique_ptr<Memory>, kSlots> memories;
  std::array<CUdeviceptr, kSlots> addresses = {};
  for (size_t slot = 0; slot < kSlots; ++slot) {
    const std::optional<HostTensor>& tensor = trial.operands[slot];
    if (!tensor) continue;
    ASSIGN_OR_RETURN(memories[slot], bench.allocator->AllocateCopy(tensor->bytes, bench.budget));
    addresses[slot] = memories[slot]->address() + tensor->view.range.offset;
  }
  if (trial.in_place) addresses[kExtra] = addresses[kOut];
  ASSIGN_OR_RETURN(const auto workspace, bench.allocator->Allocate(action.workspace_size()));
  CUstream stream = bench.stream.get();
  RETURN_IF_ERROR(action.Launch(addresses, workspace->address(), {stream, Purpose::kTune}));
  HostTensor result = *trial.operands[kOut];
  RETURN_IF_ERROR(CUDA_CALL(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(result.bytes.data()),
                            memories[kOut]->address(), result.bytes.size(), stream));
  RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, stream));
  return result;
}

}  // namespace

bool IsHopper() { return GetBench().card.architecture == 90; }

std::set<std::string> CheckCandidates(Trial trial, int multiprocessors) {
  Bench& bench = GetBench();
  bench.card = bench.context->card();
  if (multiprocessors > 0) bench.card.multiprocessors = multiprocessors;
  if (trial.in_place) trial.operands[kExtra] = trial.operands[kOut];
  const hal::Plan plan = Bind(trial);
  Problem problem = ProblemOf(bench.toolbox, plan, trial.command).value();
  if (std::getenv("SHUNTER_TEST_NO_LIBRARIES") != nullptr) {
    std::erase_if(problem.families, [](const Family& family) { return IsLibrary(family.name); });
    if (problem.families.empty()) return {};
  }
  SCOPED_TRACE(problem.key);

  std::vector<std::future<Candidates>> built;
  built.reserve(problem.families.size());
  for (const Family& family : problem.families) {
    built.push_back(std::async(std::launch::async, [&] {
      bench.context->Bind();
      return family.build("");
    }));
  }
  const std::vector<double> expected = Expected(trial);

  std::set<std::string> right;
  for (size_t index = 0; index < built.size(); ++index) {
    const std::string& family = problem.families[index].name;
    const Candidates candidates = built[index].get();
    if (!candidates.ok()) {
      // A library may decline a problem. The backend's own kernels may not.
      EXPECT_TRUE(IsLibrary(family)) << family << ": " << candidates.status();
      std::cout << family << " declines: " << candidates.status().message() << '\n';
      continue;
    }
    for (const auto& [name, action] : *candidates) {
      const absl::StatusOr<HostTensor> result = Run(bench, trial, *action);
      const std::string difference = result.ok()
                                         ? Difference(*trial.operands[kOut], *result, expected)
                                         : result.status().ToString();
      EXPECT_EQ(difference, "") << family << "/" << name;
      if (difference.empty()) right.insert(family);
    }
  }
  EXPECT_FALSE(right.empty());
  return right;
}

}  // namespace shunter::cuda
