#include "proto/ipc/channel.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <thread>

#include "proto/ipc/socket.h"
#include "tests/support/status_matchers.h"

namespace shunter::ipc {
namespace {

using absl::StatusCode;
using test::Fails;

class ChannelTest : public testing::Test {
 protected:
  Rings& rings() { return *reinterpret_cast<Rings*>(raw_.bytes().data()); }

  const UniqueFd memory_ = Channel::CreateMemory().value();
  Channel creator_ = Channel::Open(memory_.get(), Channel::Side::kCaller).value();
  Channel peer_ = Channel::Open(memory_.get(), Channel::Side::kWorker).value();
  const Mapping raw_ =
      Mapping::Shared(memory_.get(), sizeof(Rings), Mapping::Access::kReadWrite).value();
  std::string record_;
};

TEST_F(ChannelTest, RecordsKeepTheirOrderThroughWrapsAndAFullRing) {
  std::mt19937 random(1);
  std::deque<std::string> sent;
  bool was_full = false;
  for (int round = 0; round < 20; ++round) {
    for (int i = 0; i < 30; ++i) {
      const size_t size = i == 0 ? 0 : i == 1 ? kMaxRecordBytes : random() % 80'000;
      was_full |= !creator_.Send(sent.emplace_back(size, static_cast<char>(random())));
    }
    for (; !sent.empty(); sent.pop_front()) {
      creator_.Flush();
      ASSERT_TRUE(peer_.Receive(record_).value());
      ASSERT_TRUE(record_ == sent.front());
    }
  }
  EXPECT_TRUE(was_full);
  EXPECT_FALSE(peer_.Receive(record_).value());
}

TEST_F(ChannelTest, NoWakeUpIsLost) {
  constexpr int kRounds = 5000;
  const auto await = [](Channel& channel) {
    std::string record;
    while (!channel.Receive(record).value()) channel.Sleep(Time::min(), kNever);
    return record;
  };
  std::thread echo([&] {
    for (int i = 0; i < kRounds; ++i) peer_.Send(await(peer_));
  });
  for (int i = 0; i < kRounds; ++i) {
    creator_.Send(std::to_string(i));
    EXPECT_EQ(await(creator_), std::to_string(i));
  }
  echo.join();
}

TEST_F(ChannelTest, WatcherThatStopsWakesTheReaderForWhatItLeft) {
  peer_.StartWatching();
  std::thread reader([&] {
    while (!peer_.has_record()) peer_.Sleep(Time::min(), kNever);
  });
  while (rings().to_worker.doorbell != kAsleep) std::this_thread::yield();
  creator_.Send("left");
  peer_.StopWatching();
  reader.join();
  EXPECT_TRUE(peer_.Receive(record_).value());
}

TEST_F(ChannelTest, CorruptionIsReportedAndNotFollowed) {
  creator_.Send("four");
  const uint32_t size = 5;
  std::memcpy(rings().to_worker.data.data(), &size, sizeof(size));
  EXPECT_TRUE(Fails(peer_.Receive(record_), StatusCode::kDataLoss, "5 bytes among 8"));
  rings().to_worker.written = UINT64_MAX;
  EXPECT_TRUE(Fails(peer_.Receive(record_), StatusCode::kDataLoss));
}

TEST_F(ChannelTest, MemoryIsSealedAndVersioned) {
  EXPECT_NE(ftruncate(memory_.get(), 0), 0);
  ++rings().version;
  EXPECT_TRUE(Fails(Channel::Open(memory_.get(), Channel::Side::kWorker),
                    StatusCode::kFailedPrecondition, "one build"));
}

TEST(Socket, GivesTheLastWordsOfAPeerThatLeftPacketsUnread) {
  ASSERT_OK_AND_ASSIGN(auto ends, CreateSocketPair());
  ASSERT_OK(SendPacket(ends.first.get(), "unread", {}));
  ASSERT_OK(SendPacket(ends.second.get(), "last", {}));
  ends.second = UniqueFd();
  ASSERT_OK_AND_ASSIGN(const Packet packet, ReceivePacket(ends.first.get(), {}));
  EXPECT_EQ(packet.bytes, "last");
  EXPECT_TRUE(Fails(ReceivePacket(ends.first.get(), {}), StatusCode::kUnavailable));
}

TEST(Socket, CarriesFdsAndTellsOfAHangUp) {
  ASSERT_OK_AND_ASSIGN(const auto ends, CreateSocketPair());
  ASSERT_OK(SendFds(ends.first.get(), std::array{CreateSharedMemory("test", 123).value().get()}));
  ASSERT_OK_AND_ASSIGN(const auto fds, ReceiveFds(ends.second.get(), 1));
  EXPECT_EQ(FileSize(fds[0].get()).value(), 123);
  EXPECT_TRUE(Fails(ReceivePacket(ends.second.get(), {}), StatusCode::kDeadlineExceeded));

  shutdown(ends.first.get(), SHUT_RDWR);
  WaitForHangUp(ends.second.get());
  EXPECT_TRUE(
      Fails(SendFds(ends.second.get(), std::array{fds[0].get()}), StatusCode::kUnavailable));
}

}  // namespace
}  // namespace shunter::ipc
