// Whatever one client does to its rings, the worker can let go of it, and another client is served
// and keeps its data.
//
// An input is a list of moves: a kind, a size, and that many bytes.

#include <cstring>

#include "absl/strings/str_cat.h"
#include "tests/fuzz/seeds.h"
#include "tests/support/rings/rig.h"
#include "tests/support/status_matchers.h"

namespace shunter::test {
namespace {

enum Move : uint8_t {
  kSendRecord,
  // The first byte chooses a field of the rings and the second an offset; the rest is written
  // there.
  kScribble,
  // The worker takes a turn, some time later.
  kTurn,
  kEndWork,
  // The front sends one of kRequests.
  kRequest,
  kMoves
};

constexpr uint64_t kHostile = 1;
constexpr uint64_t kBystander = 2;

constexpr std::array kRequests = {
    "update_timeline { handle: 16 value: 2 }",
    "update_timeline { handle: 17 failure { code: 10 } }",
    "revoke { client: 1 handle: 16 }",
    "release_buffer: 16",
    "forget_timeline: 16",
    "forget_references: 0",
    "detach_client: 1",
};

void Scribble(RingsRig::Peer& peer, std::string_view bytes) {
  if (bytes.size() < 2) return;
  auto& rings = *reinterpret_cast<ipc::Rings*>(peer.rings.bytes().data());
  const auto offset = static_cast<uint8_t>(bytes[1]);
  ipc::Ring& ring = bytes[0] % 2 == 0 ? rings.to_worker : rings.from_worker;
  const std::array<void*, 5> fields = {&ring.written, &ring.read, &ring.doorbell,
                                       &ring.data[offset], &rings.closure};
  bytes.copy(static_cast<char*>(fields[static_cast<uint8_t>(bytes[0]) / 2 % fields.size()]), 64, 2);
}

void Play(RingsRig& rig, RingsRig::Peer& hostile, Move move, std::string_view bytes) {
  const uint8_t choice = bytes.empty() ? 0 : bytes[0];
  if (move == kSendRecord) hostile.channel.Send(bytes);
  if (move == kScribble) Scribble(hostile, bytes);
  if (move == kRequest) rig.Request(kRequests[choice % kRequests.size()]);
  if (move == kTurn) rig.Turn(std::chrono::microseconds(choice * choice));
  if (move != kEndWork) return;
  const bool fails = choice % 2 == 1 && !rig.device().info().capabilities.chains_work;
  for (const hal::Ticket ticket : rig.device().Runnable()) {
    rig.device().End(ticket, fails ? absl::InternalError("failed") : absl::OkStatus());
  }
}

void Fuzz(std::string_view input) {
  RingsRig rig(input.size() % 2 == 0 ? fake::kChaining : fake::kPlain);
  RingsRig::Peer& hostile = rig.Attach(kHostile);
  RingsRig::Peer& bystander = rig.Attach(kBystander);
  const auto run = [&](const std::string& work) {
    bystander.channel.Send(RecordOf(work));
    std::optional<absl::Status> status;
    ASSERT_TRUE(
        rig.RunUntil([&] { return (status = TakeCompletion(bystander.channel)).has_value(); }));
    EXPECT_OK(status.value_or(absl::UnknownError("")));
  };
  run("fill { buffer: 32 size: 256 byte: 7 }");

  while (input.size() >= 2) {
    const std::string_view bytes = input.substr(2, static_cast<uint8_t>(input[1]));
    Play(rig, hostile, static_cast<Move>(static_cast<uint8_t>(input[0]) % kMoves), bytes);
    input.remove_prefix(2 + bytes.size());
  }

  run("copy { source: 32 destination: 33 size: 256 }");
  EXPECT_EQ(std::ranges::count(bystander.staging.bytes(), std::byte{7}), RingsRig::kBufferBytes);
  rig.Request(absl::StrCat("detach_client: ", kHostile));
  EXPECT_TRUE(rig.RunUntil([&] { return hostile.closure.has_value(); }));
  EXPECT_FALSE(bystander.closure);
}

std::string MoveOf(Move move, const std::string& bytes = "") {
  return std::string{static_cast<char>(move), static_cast<char>(bytes.size())} + bytes;
}

std::vector<std::string> Seeds() {
  const std::string settle = MoveOf(kTurn) + MoveOf(kTurn) + MoveOf(kEndWork) + MoveOf(kTurn);
  const std::string points = "waits { timeline: 16 value: 2 } signals { timeline: 17 value: 1 }";
  const std::string call = R"(call { module: "m"
      inputs { name: "x" type: U8 shape: 9 buffer: 17 }
      outputs { name: "y" buffer: 16 } outputs { name: "w" buffer: 17 offset: 64 } })";
  std::vector<std::string> seeds = {MoveOf(kScribble, {0, 0, 100}) + settle};
  for (const std::string& work :
       {call, points, points + call, std::string("copy { source: 16 destination: 17 size: 64 }"),
        std::string("fill { buffer: 16 offset: 8 size: 64 byte: 1 }")}) {
    // The first goes by way of the front, and the second does not.
    std::string& seed = seeds.emplace_back();
    for (const char* id : {"id: 1 ", "id: 2 timeout_microseconds: 9 "}) {
      absl::StrAppend(&seed, MoveOf(kSendRecord, RecordOf(absl::StrCat(id, "queue: 16 ", work))),
                      settle);
    }
    absl::StrAppend(&seed, MoveOf(kRequest), settle);
  }
  return seeds;
}

}  // namespace
}  // namespace shunter::test

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  shunter::test::StartFuzzing(std::span(*arguments, *count), shunter::test::Seeds());
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  shunter::test::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
