// The front and a real CPU worker, with no gRPC, so that ThreadSanitizer can watch them.
#include "server/control/daemon.h"

#include <csignal>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "server/control/invocation.h"
#include "server/control/limits.h"
#include "tests/support/copier.h"
#include "tests/support/scratch_directory.h"

namespace shunter::control {
namespace {

using absl::StatusCode;
using test::Fails;
using testing::HasSubstr;

// A callback, and a way to wait for what it is given.
template <typename T = absl::Status>
class Later {
 public:
  void operator()(T value) const { promise_->set_value(std::move(value)); }
  T Get() const { return future_.get(); }

 private:
  std::shared_ptr<std::promise<T>> promise_ = std::make_shared<std::promise<T>>();
  std::shared_future<T> future_ = promise_->get_future();
};

class DaemonTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(Load("abcd")); }
  void TearDown() override {
    // A sanitizer's report ends the worker.
    EXPECT_EQ(device().restarts(), workers_killed_);
    daemon_->Stop();
  }

  Device& device() { return *daemon_->supervisor().Find("cpu:0").value(); }

  absl::Status Load(const std::string& weight) {
    const UniqueFd file = test::CopierFile(weight);
    Catalog& catalog = daemon_->services().catalog;
    ASSIGN_OR_RETURN(std::shared_ptr<Upload> upload, catalog.BeginUpload());
    RETURN_IF_ERROR(
        upload->Append(ReadFile(absl::StrCat("/proc/self/fd/", file.get()), 1 << 20).value()));
    const Later<absl::StatusOr<v1::Module>> loaded;
    catalog.Load(upload, {.name = "copier"}, loaded);
    return loaded.Get().status();
  }

  // Returns y and then w.
  absl::StatusOr<std::string> Invoke(const std::string& x) {
    auto request = test::Parse<v1::InvokeRequest>(
        absl::StrCat("module: 'copier' inputs { name: 'x' type: U8 shape: ", x.size(), "}"));
    request.mutable_inputs(0)->set_data(x);
    v1::InvokeResponse response;
    const auto invocation = std::make_shared<Invocation>(daemon_->services(), request, response);
    const Later done;
    const std::optional<absl::Status> outcome = invocation->Start();
    outcome ? done(*outcome) : invocation->Then(done);
    RETURN_IF_ERROR(done.Get());
    return response.outputs(0).data() + response.outputs(1).data();
  }

  template <typename... Parts>
  static Later<> Submit(Session& session, const Parts&... parts) {
    Later done;
    session.Submit(test::Parse<v1::Submission>(absl::StrCat(parts...)), done);
    return done;
  }

  static std::string At(const char* field, uint64_t timeline, uint64_t value) {
    return absl::StrCat(" ", field, " { timeline: ", timeline, " value: ", value, " } ");
  }

  static uint64_t CreateBuffer(Session& session, uint64_t size) {
    const Later<absl::StatusOr<uint64_t>> created;
    session.CreateBuffer("cpu:0", {size}, created);
    return created.Get().value();
  }

  static std::string NewQueue(Session& session) {
    return absl::StrCat("queue: ", session.CreateQueue("cpu:0", 0).value(), " ");
  }

  static absl::Status Wait(Session& session, uint64_t timeline, uint64_t value) {
    const Later<absl::StatusOr<uint64_t>> reached;
    session.FindTimeline(timeline).value()->Wait(value, reached);
    return reached.Get().status();
  }

  // A session's life: two queues joined by a timeline, and one submission left waiting at its end.
  void ActAsClient(int byte) {
    ASSERT_OK_AND_ASSIGN(const auto session, daemon_->OpenSession("test"));
    const uint64_t from = CreateBuffer(*session, 8);
    const uint64_t to = CreateBuffer(*session, 8);
    const uint64_t timeline = session->CreateTimeline().value();
    Submit(*session, NewQueue(*session), At("waits", timeline, 1), At("signals", timeline, 2),
           "copy { size: 8 source: ", from, " destination: ", to, "}");
    Submit(*session, NewQueue(*session), At("signals", timeline, 1),
           "fill { size: 8 buffer: ", from, " byte: ", byte, "}");
    const Later stuck = Submit(*session, NewQueue(*session), At("waits", timeline, 3));
    ASSERT_OK(session->Release(from));
    ASSERT_OK(Wait(*session, timeline, 2));
    std::string bytes;
    const Later read;
    session->FindBuffer(to).value()->Read(0, 8, bytes, read);
    ASSERT_OK(read.Get());
    EXPECT_EQ(bytes, std::string(8, static_cast<char>(byte)));
    daemon_->EndSession(*session);
    EXPECT_TRUE(Fails(stuck.Get(), StatusCode::kCancelled));
  }

  const test::ScratchDirectory directory_;
  const std::unique_ptr<Daemon> daemon_ =
      // A sanitizer reads the worker's program, to match names with its suppressions.
      Daemon::Start({.state_directory = directory_.path,
                     .targets = {"cpu"},
                     .readable_paths = {std::filesystem::canonical("/proc/self/exe").parent_path() /
                                        "shunter-worker"}})
          .value();
  uint64_t workers_killed_ = 0;
};

TEST_F(DaemonTest, ManyThreadsInvokeSubmitAndReloadAtOnce) {
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int client = 0; client < 4; ++client) {
    threads.emplace_back([this, client] {
      for (int round = 0; round < 25; ++round) {
        const std::string x(round % 5 * 30'000, static_cast<char>('a' + client));
        const std::string result = Invoke(x).value_or("failed");
        EXPECT_TRUE(result == x + "abcd" || result == x + "wxyz");
        ActAsClient(client * 25 + round);
      }
    });
  }
  for (int round = 0; round < 10; ++round) EXPECT_OK(Load(round % 2 == 0 ? "wxyz" : "abcd"));
  for (std::thread& thread : threads) thread.join();
  const std::string metrics = daemon_->RenderMetrics();
  for (const char* line : {"shunter_sessions 0\n", "shunter_modules 1\n", "{kind=\"buffer\"} 0\n",
                           "{kind=\"timeline\"} 0\n", "{kind=\"queue\"} 0\n"}) {
    EXPECT_THAT(metrics, HasSubstr(line));
  }
}

TEST_F(DaemonTest, WorkersDeathFailsItsWorkAndItsQueuesCarryOn) {
  ASSERT_OK_AND_ASSIGN(const auto session, daemon_->OpenSession("test"));
  const std::string queue = NewQueue(*session);
  const uint64_t buffer = CreateBuffer(*session, 8);
  const uint64_t never = session->CreateTimeline().value();
  const uint64_t owed = session->CreateTimeline().value();
  const Later stuck = Submit(*session, queue, At("waits", never, 1), At("signals", owed, 1));
  const Later<bool> replaced;
  daemon_->supervisor().ListenForReadiness([&](bool ready) {
    if (ready && device().restarts() > 0) replaced(true);
  });

  ++workers_killed_;
  kill(device().Describe().worker_pid(), SIGKILL);
  EXPECT_TRUE(
      Fails(stuck.Get(), StatusCode::kUnavailable, "cpu:0's worker was killed by signal 9"));
  EXPECT_EQ(Wait(*session, owed, 1), stuck.Get());
  replaced.Get();
  daemon_->supervisor().ListenForReadiness(nullptr);
  EXPECT_OK(Submit(*session, queue, "fill { buffer: ", buffer, " size: 8 }").Get());
  EXPECT_OK(Submit(*session, queue, At("signals", never, 1)).Get());
  EXPECT_EQ(Invoke("x").value(), "xabcd");
}

TEST_F(DaemonTest, CallThatArrivesAfterItsModuleFailedToLoadGetsTheCause) {
  UniqueFd file = test::CopierFile("abcd", "cuda");
  ASSERT_OK_AND_ASSIGN(auto opened,
                       module::Module::Open(file.get(), module::Module::Checksum::kTrust));
  const auto stored = std::make_shared<StoredModule>(1000, std::move(opened), std::move(file));
  const std::shared_ptr<Worker> worker = device().link()->worker;
  const Later placed;
  ASSERT_OK(stored->PlaceOn(worker, placed));
  EXPECT_TRUE(Fails(placed.Get(), StatusCode::kFailedPrecondition, "no program for cpu"));

  auto request = test::Parse<internal::Request>("submit { module: 1000 submission { call {} } }");
  request.set_id(worker->NewId());
  const Later called;
  ASSERT_OK(worker->Call(request, called));
  EXPECT_TRUE(Fails(called.Get(), StatusCode::kFailedPrecondition, "no program for cpu"));
}

TEST_F(DaemonTest, ReleasedTimelineFailsOnlyOnceNothingCanSignalIt) {
  ASSERT_OK_AND_ASSIGN(const auto session, daemon_->OpenSession("test"));
  const uint64_t gate = session->CreateTimeline().value();
  const uint64_t timeline = session->CreateTimeline().value();
  Submit(*session, NewQueue(*session), At("waits", gate, 1), At("signals", timeline, 1));
  const Later reached = Submit(*session, NewQueue(*session), At("waits", timeline, 1));
  const Later beyond = Submit(*session, NewQueue(*session), At("waits", timeline, 2));
  ASSERT_OK(session->Release(timeline));
  ASSERT_OK(session->FindTimeline(gate).value()->Signal(1));
  EXPECT_OK(reached.Get());
  EXPECT_TRUE(Fails(beyond.Get(), StatusCode::kCancelled, "was released at 1"));
}

TEST_F(DaemonTest, SessionIsHeldToItsLimits) {
  ASSERT_OK_AND_ASSIGN(const auto session, daemon_->OpenSession("test"));
  const std::string queue = NewQueue(*session);
  const uint64_t timeline = session->CreateTimeline().value();
  for (const char* field : {"waits", "signals"}) {
    std::string points;
    for (int i = 0; i <= kMaxTimelinePoints; ++i) points += At(field, timeline, 1);
    EXPECT_TRUE(Fails(Submit(*session, queue, points).Get(), StatusCode::kInvalidArgument, field));
  }
  for (size_t count = 2; count < kMaxHandles; ++count)
    ASSERT_TRUE(session->CreateQueue("cpu:0", 0).ok());
  EXPECT_TRUE(Fails(session->CreateTimeline(), StatusCode::kResourceExhausted, "65536 handles"));
  ASSERT_OK(session->Release(timeline));
  EXPECT_OK(session->CreateTimeline());
}

}  // namespace
}  // namespace shunter::control
