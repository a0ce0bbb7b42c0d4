// consumer ADDRESS MODULE: doubles three numbers with Invoke, then twice more through two queues.
#include <shunter/client.h>

#include <array>
#include <iostream>

namespace sc = shunter::client;

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const absl::StatusOr<sc::Client> client = sc::Client::Connect(argv[1]);
  if (!client.ok()) {
    std::cerr << client.status() << '\n';
    return 1;
  }
  const std::string module = client->LoadModule(argv[2]).value().id;

  std::array<float, 3> numbers = {1, 2, 3};
  const std::span bytes = std::as_writable_bytes(std::span(numbers));
  const sc::Invocation invocation = {.module = module,
                                     .inputs = {{"x", sc::DataType::kF32, {3}, bytes}}};
  const sc::Tensor doubled = client->Invoke(invocation).value().at(0);

  const sc::Buffer first = client->CreateBuffer("cpu:0", bytes.size()).value();
  const sc::Buffer second = client->CreateBuffer("cpu:0", bytes.size()).value();
  const sc::Timeline timeline = client->CreateTimeline().value();
  const auto step = [&](const sc::Buffer& from, const sc::Buffer& to, uint64_t after) {
    const sc::Call call = {.module = module,
                           .inputs = {{"x", from, 0, sc::DataType::kF32, {3}}},
                           .outputs = {{"y", to}}};
    return client->CreateQueue("cpu:0").value().Submit(
        {.waits = {{timeline, after}}, .operation = call, .signals = {{timeline, after + 1}}});
  };
  const sc::Submission last = step(second, first, 2);
  step(first, second, 1);

  absl::Status status = first.Write(std::as_bytes(std::span(doubled.data)));
  status.Update(timeline.Signal(1));
  status.Update(last.Wait({.timeout = std::chrono::minutes(1)}));
  status.Update(first.Read(bytes));
  std::cout << status << ' ' << numbers[0] << ' ' << numbers[1] << ' ' << numbers[2] << '\n';
}
