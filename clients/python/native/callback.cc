#include "clients/python/native/callback.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <thread>

namespace shunter::python {
namespace {

// A thread that asks for the GIL once the interpreter has gone would crash. So it takes one of
// these first, and the exit waits for those that are taken.
class Pass {
 public:
  Pass() { ++taken_; }
  Pass(const Pass&) = delete;
  ~Pass() { --taken_; }

  static bool valid() { return !stopped_; }

  static void Stop() {
    stopped_ = true;
    // A finalizer that hangs must not keep the process.
    const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    while (taken_ > 0 && std::chrono::steady_clock::now() < limit) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

 private:
  static inline std::atomic<int> taken_ = 0;
  static inline std::atomic<bool> stopped_ = false;
  static inline const int forgotten_in_children_ =
      pthread_atfork(nullptr, nullptr, [] { taken_ = 0; });
};

// The bytes of one tensor, for the buffer protocol.
struct LentBytes {
  static int Get(PyObject* object, Py_buffer* view, int flags) {
    const auto* self = reinterpret_cast<LentBytes*>(object);
    // NumPy would take a null address as a request to allocate.
    void* data = self->bytes.empty() ? object : static_cast<void*>(self->bytes.data());
    return PyBuffer_FillInfo(view, object, data, static_cast<Py_ssize_t>(self->bytes.size()),
                             self->read_only ? 1 : 0, flags);
  }

  static void Destroy(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    std::destroy_at(&reinterpret_cast<LentBytes*>(object)->memory);
    PyObject_Free(object);
    Py_DECREF(reinterpret_cast<PyObject*>(type));
  }

  static Object CreateType() {
    static std::array<PyType_Slot, 3> slots = {{{Py_bf_getbuffer, reinterpret_cast<void*>(Get)},
                                                {Py_tp_dealloc, reinterpret_cast<void*>(Destroy)},
                                                {}}};
    static PyType_Spec spec = {"shunter._native.LentBytes", sizeof(LentBytes), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                               slots.data()};
    return Own(PyType_FromSpec(&spec));
  }

  template <typename Byte>
  static Object Create(std::span<Byte> bytes, const std::shared_ptr<const void>& memory) {
    // Guarded by the GIL.
    static PyObject* type = nullptr;
    if (type == nullptr) type = CreateType().release();
    Object object = Own(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0));
    auto* self = reinterpret_cast<LentBytes*>(object.get());
    std::construct_at(&self->memory, memory);
    self->bytes = {const_cast<std::byte*>(bytes.data()), bytes.size()};
    self->read_only = std::is_const_v<Byte>;
    return object;
  }

  PyObject head;
  std::shared_ptr<const void> memory;
  std::span<std::byte> bytes;
  bool read_only;
};

// Null if it has raised.
PyObject* ArgumentsOf(const client::HostCall& call) {
  try {
    Object all = Own(PyTuple_New(static_cast<Py_ssize_t>(call.read.size() + call.write.size())));
    Py_ssize_t next = 0;
    const auto add = [&](const auto& tensors) {
      for (const auto& [type, shape, data] : tensors) {
        Object one = Own(PyTuple_Pack(3, ToPython(type).get(), ToPython(shape).get(),
                                      LentBytes::Create(data, call.memory).get()));
        PyTuple_SetItem(all.get(), next++, one.release());
      }
    };
    add(call.read);
    add(call.write);
    return all.release();
  } catch (const Raised&) {
    return nullptr;
  }
}

// Once it has been called, it is destroyed on the thread that called it.
class PythonFunction {
 public:
  explicit PythonFunction(PyObject* answer) : answer_(Py_NewRef(answer)) {}
  PythonFunction(const PythonFunction&) = delete;

  ~PythonFunction() {
    const Pass pass;
    if (!Pass::valid()) return;
    const PyGILState_STATE before = PyGILState_Ensure();
    Py_DECREF(answer_);
    if (keeps_thread_state_) PyGILState_Release(PyGILState_LOCKED);
    PyGILState_Release(before);
  }

  // At its exit Python ends this thread by unwinding, without the GIL. So nothing here that is
  // Python's has a destructor.
  absl::Status Call(const client::HostCall& call) {
    PyGILState_STATE before = PyGILState_UNLOCKED;
    {
      const Pass pass;
      if (!Pass::valid()) return absl::AbortedError("the client's interpreter is exiting");
      before = PyGILState_Ensure();
    }
    // Making one for each call would be slow, and would lose the function's thread-local values.
    if (!std::exchange(keeps_thread_state_, true)) PyGILState_Ensure();
    PyObject* arguments = ArgumentsOf(call);
    PyObject* failure = arguments != nullptr ? PyObject_CallObject(answer_, arguments) : nullptr;
    absl::Status status;
    if (failure == nullptr) {
      PyErr_WriteUnraisable(answer_);
      status = absl::AbortedError("the client could not call its function");
    } else if (PyBytes_Check(failure)) {
      status = absl::AbortedError(Convert<std::string>(failure));
    }
    Py_XDECREF(failure);
    Py_XDECREF(arguments);
    PyGILState_Release(before);
    return status;
  }

 private:
  PyObject* const answer_;
  bool keeps_thread_state_ = false;
};

}  // namespace

client::HostFunction ToHostFunction(PyObject* answer) {
  return std::bind_front(&PythonFunction::Call, std::make_shared<PythonFunction>(answer));
}

absl::Status StopCallbacks() {
  PyThreadState* thread = PyEval_SaveThread();
  Pass::Stop();
  PyEval_RestoreThread(thread);
  return absl::OkStatus();
}

}  // namespace shunter::python
