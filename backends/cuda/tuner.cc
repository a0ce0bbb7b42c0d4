#include "backends/cuda/tuner.h"

#include <algorithm>
#include <deque>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "backends/cuda/log.h"
#include "backends/cuda/stopwatch.h"
#include "base/status.h"
#include "base/task_runner.h"

namespace shunter::cuda {
namespace {

// The round before the first tier, which builds only what the cache names.
constexpr int kRemembered = -1;
constexpr int kLastTier = 2;
constexpr size_t kMostThreads = 12;

}  // namespace

// One distinct problem on its way to a solution.
struct Tuner::Search {
  const Problem* problem = nullptr;
  std::optional<ChoiceCache::Choice> remembered;
  // This round's, named "family/candidate".
  std::vector<Candidate> candidates;
  Solution solution;
  // The latest reason for having no solution.
  absl::Status failure = absl::UnimplementedError("no algorithm suits it");
};

Tuner::Tuner(Context& context, Allocator& allocator, const std::filesystem::path& cache_directory)
    : context_(context),
      allocator_(allocator),
      choices_(cache_directory,
               absl::StrCat(context.card().name, " ", context.card().multiprocessors)) {}

std::vector<absl::StatusOr<Tuner::Solution>> Tuner::Solve(std::span<const Problem> problems) {
  if (problems.empty()) return {};
  const std::lock_guard lock(mutex_);
  std::erase_if(live_, [](const auto& entry) { return entry.second.expired(); });
  if (std::ranges::any_of(problems, [&](const Problem& one) { return !choices_.Find(one.key); })) {
    choices_.Load();
  }
  std::map<std::string, Search> searches;
  std::vector<Search*> open;
  for (const Problem& problem : problems) {
    Search& search = searches[problem.key];
    if (std::exchange(search.problem, &problem) != nullptr) continue;
    search.remembered = choices_.Find(problem.key);
    search.solution = {live_[problem.key].lock(),
                       search.remembered ? search.remembered->microseconds : 0};
    open.push_back(&search);
  }
  for (int tier = kRemembered; tier <= kLastTier && !context_.lost(); ++tier) {
    std::erase_if(open, [](const Search* search) { return search->solution.action != nullptr; });
    Build(open, tier);
    Judge(open);
    for (Search* search : open) search->remembered.reset();
  }
  if (const absl::Status status = choices_.Save(); !status.ok()) {
    LogWarning("cannot save the chosen algorithms: " + status.ToString());
  }

  std::vector<absl::StatusOr<Solution>> results;
  for (const Problem& problem : problems) {
    const Search& search = searches[problem.key];
    results.emplace_back(search.solution);
    if (search.solution.action == nullptr) results.back() = search.failure;
  }
  return results;
}

// Building is mostly compiling and loading, so it is done in parallel and before any timing.
void Tuner::Build(std::span<Search* const> searches, int tier) {
  struct Job {
    Search* search;
    const Family* family;
    std::string wanted;
    Candidates result = absl::UnknownError("not built");
  };
  std::deque<Job> jobs;
  for (Search* search : searches) {
    search->candidates.clear();
    for (const Family& family : search->problem->families) {
      const std::string prefix = family.name + "/";
      if (search->remembered && absl::StartsWith(search->remembered->name, prefix)) {
        jobs.push_back({search, &family, search->remembered->name.substr(prefix.size())});
      } else if (family.tier == tier) {
        jobs.push_back({search, &family});
      }
    }
  }
  if (jobs.empty()) return;
  {
    TaskRunner threads(
        std::min({jobs.size(), kMostThreads, size_t{std::thread::hardware_concurrency()} + 1}));
    for (Job& job : jobs) {
      threads.Post([&] {
        context_.Bind();
        job.result = job.family->build(job.wanted);
      });
    }
  }
  for (auto& [search, family, wanted, result] : jobs) {
    if (!result.ok()) {
      search->failure = result.status();
      LogDetail(
          absl::StrCat(search->problem->key, ": ", family->name, ": ", result.status().message()));
      continue;
    }
    for (const auto& [name, action] : *result) {
      if (!wanted.empty() && name != wanted) continue;
      search->candidates.push_back({absl::StrCat(family->name, "/", name), action});
    }
  }
}

void Tuner::Judge(std::span<Search* const> searches) {
  std::optional<absl::StatusOr<std::unique_ptr<Stopwatch>>> stopwatch;
  for (Search* search : searches) {
    const std::vector<Candidate>& candidates = search->candidates;
    if (candidates.empty()) continue;
    if (!stopwatch) stopwatch = Stopwatch::Create(context_, allocator_);
    const auto times = stopwatch->ok() ? (**stopwatch)->Time(search->problem->operands, candidates)
                                       : stopwatch->status();
    context_.Probe();
    if (!times.ok() || context_.lost()) {
      search->failure = times.ok() ? context_.health() : times.status();
      continue;
    }
    std::optional<size_t> best;
    std::string report = search->problem->key + ":";
    for (size_t index = 0; index < candidates.size(); ++index) {
      const absl::StatusOr<double>& time = (*times)[index];
      absl::StrAppend(&report, " ", candidates[index].name, " ",
                      time.ok() ? absl::StrFormat("%.1fus", *time) : time.status().ToString());
      if (!time.ok()) {
        search->failure = time.status();
      } else if (!best || *time < *(*times)[*best]) {
        best = index;
      }
    }
    LogDetail(report);
    if (best) Accept(*search, candidates[*best], *(*times)[*best]);
  }
}

void Tuner::Accept(Search& search, const Candidate& candidate, double microseconds) {
  if (search.remembered) {
    microseconds = search.remembered->microseconds;
  } else {
    ++timed_problems_;
    choices_.Insert(search.problem->key, {candidate.name, microseconds});
  }
  search.solution = {candidate.action, microseconds};
  live_[search.problem->key] = candidate.action;
}

}  // namespace shunter::cuda
