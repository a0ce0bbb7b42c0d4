// The C++ client's side of `./dev bench latency`, in the modes of shunter-bench-cuda.
//
//   shunter-bench-client launch|hop ADDRESS DEVICE MODULE COUNT SIZE
//
// MODULE adds 1 to each of 32 floats in its output, "data".

#include "shunter/client.h"
#include "tests/bench/timing.h"

namespace shunter::client {
namespace {

absl::StatusOr<std::string> Run(std::span<char*> words) {
  const absl::Status usage =
      absl::InvalidArgumentError("give MODE ADDRESS DEVICE MODULE COUNT SIZE");
  if (words.size() != 6) return usage;
  const bool hopping = std::string_view(words[0]) == "hop";
  const uint64_t count = bench::NumberOf(words[4]);
  const uint64_t hops = bench::NumberOf(words[5]);
  if (count == 0 || hops == 0) return usage;

  std::vector<float> sums(32);
  ASSIGN_OR_RETURN(const Client client, Client::Connect(words[1]));
  ASSIGN_OR_RETURN(const Buffer data, client.CreateBuffer(words[2], sums.size() * sizeof(float)));
  ASSIGN_OR_RETURN(const Queue first, client.CreateQueue(words[2]));
  ASSIGN_OR_RETURN(const Queue second, client.CreateQueue(words[2]));
  ASSIGN_OR_RETURN(const Timeline timeline, client.CreateTimeline());
  Work work = {.operation = Call{.module = words[3], .outputs = {{"data", data}}}};
  if (hopping) work.waits = work.signals = {{timeline}};

  uint64_t steps = 0;
  const auto launch = [&] {
    ++steps;
    return first.Submit(work).Wait();
  };
  // A failure would reach the last through the timeline.
  const auto hop = [&] {
    std::optional<Submission> last;
    for (uint64_t index = 0; index < hops; ++index) {
      work.waits[0].value = steps;
      work.signals[0].value = ++steps;
      last = (index % 2 == 0 ? first : second).Submit(work);
    }
    return last->Wait();
  };
  ASSIGN_OR_RETURN(const std::string result, hopping ? bench::Percentiles(count, hops, hop)
                                                     : bench::Percentiles(count, 1, launch));
  RETURN_IF_ERROR(data.Read(std::as_writable_bytes(std::span(sums))));
  if (sums == std::vector<float>(sums.size(), steps)) return result;
  return absl::DataLossError("the kernel gave the wrong sums");
}

}  // namespace
}  // namespace shunter::client

int main(int argc, char** argv) {
  return shunter::bench::Report(shunter::client::Run({argv + 1, argv + argc}));
}
