// shunter._native: the C++ client's calls as plain functions. _native.pyi gives their signatures.

#include <exception>

#include "clients/python/native/callback.h"
#include "clients/python/native/convert.h"
#include "clients/python/native/dlpack.h"

namespace shunter::python {
namespace {

using client::Buffer;
using client::Client;
using client::Patience;
using client::Queue;
using client::Submission;
using client::Timeline;

// Runs `call` without the GIL. It takes the GIL back now and then to run signal handlers, and gives
// up if one raises.
template <typename Call>
auto Blocking(Timeout timeout, Call call) {
  PyThreadState* thread = PyEval_SaveThread();
  const auto interrupted = [&thread] {
    PyEval_RestoreThread(thread);
    const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
    thread = PyEval_SaveThread();
    return raised;
  };
  // Not a destructor: at exit, Python ends a daemon thread by unwinding from PyEval_RestoreThread.
  std::optional<decltype(call(Patience{}))> result;
  try {
    result.emplace(call(Patience{timeout, interrupted}));
  } catch (const std::exception&) {
    PyEval_RestoreThread(thread);
    throw;
  }
  PyEval_RestoreThread(thread);
  if (PyErr_Occurred() != nullptr) throw Raised{};
  return *std::move(result);
}

// As Blocking, for the method of `self` that takes `arguments` and then a Patience.
template <typename Method, typename Self, typename... Arguments>
auto Await(Timeout timeout, Method method, const Self& self, const Arguments&... arguments) {
  return Blocking(timeout,
                  [&](const Patience& patience) { return (self.*method)(arguments..., patience); });
}

auto Connect(const std::string& address, Timeout timeout, const std::string& token,
             const std::string& ca, const std::string& certificate, const std::string& key) {
  return Blocking(timeout, [&](const Patience& patience) {
    return Client::Connect(address, patience, {token, ca, certificate, key});
  });
}

auto Close(const Client& client) {
  return Blocking({}, [&](const Patience&) {
    client.Close();
    return absl::OkStatus();
  });
}

auto ListDevices(const Client& client) { return Await({}, &Client::ListDevices, client); }

auto LoadModule(const Client& client, const std::string& path, const std::string& name,
                const std::string& device) {
  return Await({}, &Client::LoadModule, client, path, client::LoadOptions{name, device});
}

auto GetModule(const Client& client, const std::string& module) {
  return Await({}, &Client::GetModule, client, module);
}

auto ListModules(const Client& client) { return Await({}, &Client::ListModules, client); }

auto UnloadModule(const Client& client, const std::string& module) {
  return Await({}, &Client::UnloadModule, client, module);
}

using Input =
    std::tuple<std::string, client::DataType, std::vector<int64_t>, Borrowed<const std::byte>>;

using Target =
    std::tuple<std::string, std::string, std::string, std::optional<client::Sequence>, int32_t>;
using Attachments = std::vector<client::Attachment>;

client::Invocation InvocationOf(const Target& target, std::vector<client::TensorView> inputs,
                                const Attachments& attachments = {}) {
  const auto& [module, entry_point, device, sequence, priority] = target;
  return {module, entry_point, device, std::move(inputs), attachments, sequence, priority};
}

std::vector<client::TensorView> ViewsOf(const std::vector<Input>& inputs) {
  std::vector<client::TensorView> views;
  views.reserve(inputs.size());
  for (const auto& [name, type, shape, data] : inputs) {
    views.push_back({name, type, shape, data.bytes()});
  }
  return views;
}

auto Invoke(const Client& client, const Target& target, const std::vector<Input>& inputs,
            const Attachments& attachments, Timeout timeout) {
  return Await(timeout, &Client::Invoke, client,
               InvocationOf(target, ViewsOf(inputs), attachments));
}

auto ResolveOnHost(const Client& client, const Target& target, const std::vector<Input>& inputs,
                   Timeout timeout) {
  return Blocking(timeout, [&](const Patience& patience) {
    return client.Resolve(InvocationOf(target, ViewsOf(inputs)), patience);
  });
}

auto Resolve(const Client& client, client::CudaStream stream, const Target& target,
             const std::vector<client::TensorView>& inputs, Timeout timeout) {
  return Blocking(timeout, [&](const Patience& patience) {
    return client.Resolve(stream, InvocationOf(target, inputs), patience);
  });
}

auto InvokeOn(const Client& client, client::CudaStream stream, const Target& target,
              const std::vector<client::TensorView>& inputs,
              const std::vector<std::span<std::byte>>& outputs, const Attachments& attachments,
              Timeout timeout) {
  return Await(timeout, &Client::InvokeOn, client, stream,
               InvocationOf(target, inputs, attachments), outputs);
}

client::Sequence CreateSequence() { return {}; }

auto EndSequence(const client::Sequence& sequence) {
  return Blocking({}, [&](const Patience&) {
    sequence.End();
    return absl::OkStatus();
  });
}

auto ImportFile(const Client& client, const std::string& device, int fd) {
  return Await({}, &Client::ImportFile, client, device, fd);
}

auto CreateCallback(const Client& client, const std::string& device, PyObject* answer) {
  return Await({}, &Client::CreateCallback, client, device, ToHostFunction(answer));
}

bool IsLocal(const Client& client) {
  return Blocking({}, [&](const Patience&) { return client.local(); });
}

auto CreateHostBuffer(const Client& client, const std::string& device, uint64_t size) {
  return Await({}, &Client::CreateHostBuffer, client, device, size);
}

auto ImportBuffer(const Client& client, const std::string& device, int fd, uint64_t size) {
  return Await({}, &Client::ImportBuffer, client, device, fd, size);
}

auto AcceptBuffer(const Client& client, const std::string& token) {
  return Await({}, &Client::AcceptBuffer, client, token);
}

auto AcceptTimeline(const Client& client, const std::string& token) {
  return Await({}, &Client::AcceptTimeline, client, token);
}

Object DescribeBuffer(const Buffer& buffer) { return Tuple(buffer.device(), buffer.size()); }

auto Map(const Buffer& buffer) { return Await({}, &Buffer::Map, buffer); }

auto Export(const Buffer& buffer) { return Await({}, &Buffer::Export, buffer); }

auto Trust(const Buffer& buffer) { return Await({}, &Buffer::Trust, buffer); }

auto GrantBuffer(const Buffer& buffer) { return Await({}, &Buffer::Grant, buffer); }

Object Dlpack(const Buffer& buffer, uint64_t offset, std::tuple<uint8_t, uint8_t> type,
              std::vector<int64_t> shape, bool versioned) {
  const auto memory = Map(buffer);
  if (!memory.ok()) return ToPython(memory.status());
  return ToDlpack(buffer, *memory, offset, type, std::move(shape), versioned);
}

auto GrantTimeline(const Timeline& timeline, bool may_signal) {
  return Await({}, &Timeline::Grant, timeline, may_signal);
}

auto NotifyTimeline(const Timeline& timeline, uint64_t value) {
  return Await({}, &Timeline::Notify, timeline, value);
}

auto SignalFrom(const Timeline& timeline, client::CudaStream stream, uint64_t value) {
  return Await({}, &Timeline::SignalFrom, timeline, stream, value);
}

auto WaitOn(const Timeline& timeline, client::CudaStream stream, uint64_t value) {
  return Await({}, &Timeline::WaitOn, timeline, stream, value);
}

auto NotifySubmission(const Submission& submission) { return submission.Notify(); }

int NoticeFd(const client::Notice& notice) { return notice.fd(); }

auto CreateBuffer(const Client& client, const std::string& device, uint64_t size) {
  return Await({}, &Client::CreateBuffer, client, device, size);
}

auto CreatePooledBuffer(const Client& client, const std::string& device, uint64_t size) {
  return Await({}, &Client::CreatePooledBuffer, client, device, size);
}

auto Write(const Buffer& buffer, const Borrowed<const std::byte>& from, uint64_t offset) {
  return Await({}, &Buffer::Write, buffer, from.bytes(), offset);
}

auto Read(const Buffer& buffer, const Borrowed<std::byte>& to, uint64_t offset) {
  return Await({}, &Buffer::Read, buffer, to.bytes(), offset);
}

auto CreateTimeline(const Client& client) { return Await({}, &Client::CreateTimeline, client); }

auto Signal(const Timeline& timeline, uint64_t value) {
  return Await({}, &Timeline::Signal, timeline, value);
}

auto Fail(const Timeline& timeline, const std::string& reason) {
  return Await({}, &Timeline::Fail, timeline, reason);
}

auto WaitTimeline(const Timeline& timeline, uint64_t value, Timeout timeout) {
  return Await(timeout, &Timeline::Wait, timeline, value);
}

auto CreateQueue(const Client& client, const std::string& device, int32_t priority,
                 client::DebugMode debug, Timeout deadline) {
  return Blocking({}, [&](const Patience& patience) {
    return client.CreateQueue(device, client::QueueOptions{priority, debug, deadline}, patience);
  });
}

template <typename Handle>
absl::Status Release(const Handle& handle) {
  return Await({}, &Handle::Release, handle);
}

// Keeps the GIL, which costs less than the call would spend giving it up and taking it back.
template <typename Operation>
Submission Submit(const Queue& queue, Operation operation, std::vector<client::TimelinePoint> waits,
                  std::vector<client::TimelinePoint> signals, Timeout timeout) {
  return queue.Submit({std::move(waits), std::move(operation), std::move(signals), timeout});
}

bool Done(const Submission& submission) { return submission.done(); }

auto WaitSubmission(const Submission& submission, Timeout timeout) {
  return Await(timeout, &Submission::Wait, submission);
}

absl::Status Cancel(const Submission& submission) {
  submission.Cancel();
  return absl::OkStatus();
}

template <typename Result, typename... Arguments>
PyObject* CallWithTuple(Result (*function)(Arguments...), PyObject* arguments) {
  try {
    using Values = std::tuple<std::decay_t<Arguments>...>;
    return ToPython(std::apply(function, Convert<Values>(arguments))).release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

template <auto Function>
constexpr PyMethodDef Define(const char* name) {
  return {name, [](PyObject*, PyObject* arguments) { return CallWithTuple(Function, arguments); },
          METH_VARARGS, nullptr};
}

}  // namespace
}  // namespace shunter::python

PyMODINIT_FUNC PyInit__native() {
  using namespace shunter::python;  // NOLINT(google-build-using-namespace)
  namespace client = shunter::client;
  static PyMethodDef methods[] = {
      Define<Connect>("connect"),
      Define<Close>("close"),
      Define<ListDevices>("list_devices"),
      Define<LoadModule>("load_module"),
      Define<GetModule>("get_module"),
      Define<ListModules>("list_modules"),
      Define<UnloadModule>("unload_module"),
      Define<Invoke>("invoke"),
      Define<CreateBuffer>("create_buffer"),
      Define<Write>("write"),
      Define<Read>("read"),
      Define<Release<Buffer>>("release_buffer"),
      Define<CreateTimeline>("create_timeline"),
      Define<Signal>("signal"),
      Define<Fail>("fail"),
      Define<WaitTimeline>("wait_timeline"),
      Define<Release<Timeline>>("release_timeline"),
      Define<CreateQueue>("create_queue"),
      Define<Submit<client::Call>>("submit_call"),
      Define<Submit<client::Copy>>("submit_copy"),
      Define<Submit<client::Fill>>("submit_fill"),
      Define<Submit<std::monostate>>("submit_barrier"),
      Define<Release<Queue>>("release_queue"),
      Define<Done>("done"),
      Define<WaitSubmission>("wait_submission"),
      Define<Cancel>("cancel"),
      Define<IsLocal>("is_local"),
      Define<Resolve>("resolve"),
      Define<InvokeOn>("invoke_on"),
      Define<CreateHostBuffer>("create_host_buffer"),
      Define<ImportBuffer>("import_buffer"),
      Define<AcceptBuffer>("accept_buffer"),
      Define<AcceptTimeline>("accept_timeline"),
      Define<DescribeBuffer>("describe_buffer"),
      Define<Map>("map"),
      Define<Export>("export"),
      Define<Trust>("trust"),
      Define<GrantBuffer>("grant_buffer"),
      Define<Dlpack>("to_dlpack"),
      Define<DescribeDlpack>("describe_dlpack"),
      Define<GrantTimeline>("grant_timeline"),
      Define<NotifyTimeline>("notify_timeline"),
      Define<SignalFrom>("signal_from"),
      Define<WaitOn>("wait_on"),
      Define<NotifySubmission>("notify_submission"),
      Define<NoticeFd>("notice_fd"),
      Define<ResolveOnHost>("resolve_on_host"),
      Define<CreateSequence>("create_sequence"),
      Define<EndSequence>("end_sequence"),
      Define<CreatePooledBuffer>("create_pooled_buffer"),
      Define<Submit<client::Allocate>>("submit_allocate"),
      Define<Submit<client::Free>>("submit_free"),
      Define<ImportFile>("import_file"),
      Define<Submit<client::FileTransfer>>("submit_file_transfer"),
      Define<Release<client::File>>("release_file"),
      Define<CreateCallback>("create_callback"),
      Define<Release<client::Callback>>("release_callback"),
      Define<StopCallbacks>("stop_callbacks"),
      {},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "shunter._native", nullptr, 0, methods};
  return PyModuleDef_Init(&module);
}
