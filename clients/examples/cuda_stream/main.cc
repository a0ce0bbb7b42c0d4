// Chains a program's own kernels before and after a model, with no host synchronisation between.
//
//   shunter-example-cuda-stream MODULE ENTRY_POINT
//
// The entry point must take x: f32[n] and give y = x + 1.

#include <shunter/client.h>

#include <cstdlib>
#include <iostream>
#include <vector>

#include "kernels.h"

namespace sc = shunter::client;

namespace {

constexpr int kSize = 100'000;
constexpr size_t kBytes = kSize * sizeof(float);

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::exit(EXIT_FAILURE);
}

void Check(cudaError_t error) {
  if (error != cudaSuccess) Check(absl::InternalError(cudaGetErrorString(error)));
}

template <typename T>
T Take(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Waits for the stream, which is the only time that this program does.
void Verify(const char* way, cudaStream_t stream, const float* result, float first) {
  std::vector<float> values(kSize);
  Check(cudaMemcpyAsync(values.data(), result, kBytes, cudaMemcpyDeviceToHost, stream));
  Check(cudaStreamSynchronize(stream));
  int right = 0;
  for (int i = 0; i < kSize; ++i) right += values[i] == 10 * (first + i + 1);
  std::cout << way << ": " << right << " of " << kSize << " right\n";
}

// The short way: one call, on memory of the program's own.
void WithInvokeOn(const sc::Client& client, const sc::Call& model, cudaStream_t stream) {
  float* x = nullptr;
  Check(cudaMalloc(reinterpret_cast<void**>(&x), 2 * kBytes));
  float* y = x + kSize;
  const sc::TensorView input = {
      "x", sc::DataType::kF32, {kSize}, std::as_bytes(std::span(x, kSize))};
  const std::vector outputs = {std::as_writable_bytes(std::span(y, kSize))};

  Count(stream, x, kSize, 5);
  const sc::Submission call = Take(client.InvokeOn(
      {stream}, {.module = model.module, .entry_point = model.entry_point, .inputs = {input}},
      outputs));
  Scale(stream, y, x, kSize);

  Verify("InvokeOn", stream, x, 5);
  Check(call.Wait());
  Check(cudaFree(x));
}

// With no copy at all: the daemon's buffers, and a timeline handed each way.
void WithTimeline(const sc::Client& client, sc::Call call, cudaStream_t stream) {
  const sc::Buffer x = Take(client.CreateBuffer("cuda:0", kBytes));
  const sc::Buffer y = Take(client.CreateBuffer("cuda:0", kBytes));
  const sc::Queue queue = Take(client.CreateQueue("cuda:0"));
  const sc::Timeline timeline = Take(client.CreateTimeline());
  auto* x_data = reinterpret_cast<float*>(Take(x.Map()).bytes.data());
  auto* y_data = reinterpret_cast<float*>(Take(y.Map()).bytes.data());
  call.inputs = {{"x", x, 0, sc::DataType::kF32, {kSize}}};
  call.outputs = {{"y", y}};

  Count(stream, x_data, kSize, 7);
  Check(timeline.SignalFrom({stream}, 1));
  queue.Submit({.waits = {{timeline, 1}}, .operation = call, .signals = {{timeline, 2}}});
  Check(timeline.WaitOn({stream}, 2));
  Scale(stream, y_data, x_data, kSize);

  Verify("timeline", stream, x_data, 7);
  // A failure lets the stream go on too, and shows here.
  Take(timeline.Wait(2));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) Check(absl::InvalidArgumentError("give MODULE ENTRY_POINT"));
  const sc::Client client = Take(sc::Client::Connect());
  const sc::Call model = {.module = argv[1], .entry_point = argv[2]};
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  WithInvokeOn(client, model, stream);
  WithTimeline(client, model, stream);
}
