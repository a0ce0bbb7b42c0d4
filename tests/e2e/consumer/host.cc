// host ADDRESS MODULE: prints what callbacks that work, fail and throw make of a sequence's calls.
#include <shunter/client.h>

#include <array>
#include <cstring>
#include <iostream>
#include <stdexcept>

namespace sc = shunter::client;

namespace {

absl::Status Add(const sc::HostCall& call) {
  const auto* x = reinterpret_cast<const float*>(call.read[0].data.data());
  auto* kept = reinterpret_cast<float*>(call.write[0].data.data());
  for (int64_t index = 0; index < call.read[0].shape[0]; ++index) kept[index] += x[index];
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const sc::Client client = sc::Client::Connect(argv[1]).value();
  const std::array<float, 4> numbers = {1, 2, 3, 4};
  sc::Invocation invocation = {
      .module = client.LoadModule(argv[2]).value().id,
      .entry_point = "update",
      .inputs = {{"x", sc::DataType::kF32, {4}, std::as_bytes(std::span(numbers))}},
      .sequence = sc::Sequence()};

  const std::vector<sc::HostFunction> functions = {
      Add,
      Add,
      [](const sc::HostCall&) { return absl::NotFoundError("returned"); },
      [](const sc::HostCall&) -> absl::Status { throw std::runtime_error("thrown"); },
      [](const sc::HostCall&) -> absl::Status { throw 1; },
      Add};
  for (const sc::HostFunction& function : functions) {
    invocation.attachments = {{"f", client.CreateCallback("cpu:0", function).value()}};
    const auto outputs = client.Invoke(invocation, {.timeout = std::chrono::minutes(1)});
    if (!outputs.ok()) {
      std::cout << outputs.status() << '\n';
      continue;
    }
    std::array<float, 4> held = {};
    std::memcpy(held.data(), outputs->at(0).data.data(), sizeof(held));
    std::cout << held.back() << '\n';
  }
}
