// Conversions between Python objects and the C++ client's values, within the stable ABI.
#pragma once

#include <Python.h>

#include <chrono>
#include <concepts>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <typeinfo>
#include <utility>
#include <vector>

#include "shunter/client.h"

namespace shunter::python {

// Thrown once a Python exception has been set, and caught where the call returns to Python.
struct Raised {};

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Decref>;

// Takes the result of a C API call that returns a new reference.
inline Object Own(PyObject* object) {
  if (object == nullptr) throw Raised{};
  return Object(object);
}

// Handles cross as capsules, which carry the name of their type.
template <typename T>
concept Opaque = std::derived_from<T, client::Handle> || std::same_as<T, client::Client> ||
                 std::same_as<T, client::Submission> || std::same_as<T, client::Notice> ||
                 std::same_as<T, client::Sequence>;

// An object's memory, which cannot move or be resized while this lives.
template <typename Byte>
class Borrowed {
 public:
  explicit Borrowed(PyObject* object) {
    auto view = std::make_unique<Py_buffer>();
    const int flags = std::is_const_v<Byte> ? PyBUF_SIMPLE : PyBUF_WRITABLE;
    if (PyObject_GetBuffer(object, view.get(), flags) != 0) throw Raised{};
    view_.reset(view.release());
  }

  std::span<Byte> bytes() const {
    return {static_cast<Byte*>(view_->buf), static_cast<size_t>(view_->len)};
  }

 private:
  struct GiveBack {
    void operator()(Py_buffer* view) const {
      PyBuffer_Release(std::unique_ptr<Py_buffer>(view).get());
    }
  };
  std::unique_ptr<Py_buffer, GiveBack> view_;
};

// From<T>::Convert makes a T of a Python object.
template <typename T>
struct From;

template <typename T>
T Convert(PyObject* object) {
  return From<T>::Convert(object);
}

template <>
struct From<bool> {
  static bool Convert(PyObject* object) {
    const int truth = PyObject_IsTrue(object);
    if (truth < 0) throw Raised{};
    return truth != 0;
  }
};

template <>
struct From<PyObject*> {
  static PyObject* Convert(PyObject* object) { return object; }
};

// From an address.
template <typename T>
struct From<T*> {
  static T* Convert(PyObject* object) {
    return reinterpret_cast<T*>(python::Convert<uintptr_t>(object));
  }
};

template <std::integral T>
struct From<T> {
  static T Convert(PyObject* object) {
    const Object index = Own(PyNumber_Index(object));
    const auto value = [&] {
      if constexpr (std::is_signed_v<T>) {
        return PyLong_AsLongLong(index.get());
      } else {
        return PyLong_AsUnsignedLongLong(index.get());
      }
    }();
    if (PyErr_Occurred() == nullptr && std::in_range<T>(value)) return static_cast<T>(value);
    PyErr_Clear();
    PyErr_Format(PyExc_OverflowError, "%R is not from %lld to %llu", object,
                 static_cast<long long>(std::numeric_limits<T>::min()),
                 static_cast<unsigned long long>(std::numeric_limits<T>::max()));
    throw Raised{};
  }
};

template <typename T>
  requires std::is_enum_v<T>
struct From<T> {
  static T Convert(PyObject* object) { return static_cast<T>(python::Convert<int32_t>(object)); }
};

// From str, or from bytes as paths are.
template <>
struct From<std::string> {
  static std::string Convert(PyObject* object) {
    Py_ssize_t size = 0;
    if (PyBytes_Check(object))
      return {PyBytes_AsString(object), static_cast<size_t>(PyBytes_Size(object))};
    if (!PyUnicode_Check(object)) {
      PyErr_Format(PyExc_TypeError, "expected a str, not %R", Py_TYPE(object));
      throw Raised{};
    }
    const char* text = PyUnicode_AsUTF8AndSize(object, &size);
    if (text == nullptr) throw Raised{};
    return {text, static_cast<size_t>(size)};
  }
};

using Timeout = std::optional<std::chrono::nanoseconds>;

// From seconds or None.
template <>
struct From<Timeout> {
  static Timeout Convert(PyObject* object) {
    if (object == Py_None) return std::nullopt;
    const double seconds = PyFloat_AsDouble(object);
    if (PyErr_Occurred() != nullptr) throw Raised{};
    if (!(seconds >= 0)) {
      PyErr_Format(PyExc_ValueError, "a timeout must be 0 or more seconds, not %R", object);
      throw Raised{};
    }
    return std::chrono::nanoseconds(static_cast<int64_t>(std::min(seconds, 1e9) * 1e9));
  }
};

template <Opaque T>
struct From<T> {
  static T Convert(PyObject* object) {
    const void* value = PyCapsule_GetPointer(object, typeid(T).name());
    if (value != nullptr) return *static_cast<const T*>(value);
    PyErr_SetString(PyExc_TypeError, "one kind of handle was given in place of another");
    throw Raised{};
  }
};

template <Opaque T>
struct From<std::optional<T>> {
  static std::optional<T> Convert(PyObject* object) {
    return object == Py_None ? std::nullopt : std::optional(python::Convert<T>(object));
  }
};

using FileOrCallback = decltype(client::Attachment::handle);

template <>
struct From<FileOrCallback> {
  static FileOrCallback Convert(PyObject* object) {
    if (PyCapsule_IsValid(object, typeid(client::File).name()) != 0) {
      return python::Convert<client::File>(object);
    }
    return python::Convert<client::Callback>(object);
  }
};

template <typename Byte>
struct From<Borrowed<Byte>> {
  static Borrowed<Byte> Convert(PyObject* object) { return Borrowed<Byte>(object); }
};

template <typename T>
struct From<std::vector<T>> {
  static std::vector<T> Convert(PyObject* object) {
    const Object items = Own(PySequence_Tuple(object));
    std::vector<T> result;
    const Py_ssize_t size = PyTuple_Size(items.get());
    result.reserve(size);
    for (Py_ssize_t i = 0; i < size; ++i) {
      result.push_back(python::Convert<T>(PyTuple_GetItem(items.get(), i)));
    }
    return result;
  }
};

// Makes a T of the items of a tuple, which are converted to Fields.
template <typename T, typename... Fields>
struct FromTuple {
  static T Convert(PyObject* tuple) {
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != sizeof...(Fields)) {
      PyErr_Format(PyExc_TypeError, "expected a tuple of %zu items", sizeof...(Fields));
      throw Raised{};
    }
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return T{python::Convert<Fields>(PyTuple_GetItem(tuple, kIndex))...};
    }(std::index_sequence_for<Fields...>());
  }
};

template <typename... Fields>
struct From<std::tuple<Fields...>> : FromTuple<std::tuple<Fields...>, Fields...> {};
template <>
struct From<client::TimelinePoint> : FromTuple<client::TimelinePoint, client::Timeline, uint64_t> {
};
template <>
struct From<client::Binding> : FromTuple<client::Binding, std::string, client::Buffer, uint64_t,
                                         client::DataType, std::vector<int64_t>> {};
template <>
struct From<client::Attachment> : FromTuple<client::Attachment, std::string, FileOrCallback> {};
template <>
struct From<client::Call>
    : FromTuple<client::Call, std::string, std::string, std::vector<client::Binding>,
                std::vector<client::Binding>, std::vector<client::Attachment>> {};
template <>
struct From<client::Copy>
    : FromTuple<client::Copy, client::Buffer, uint64_t, client::Buffer, uint64_t, uint64_t> {};
template <>
struct From<client::Fill> : FromTuple<client::Fill, client::Buffer, uint64_t, uint64_t, uint8_t> {};
template <>
struct From<client::Allocate> : FromTuple<client::Allocate, client::Buffer> {};
template <>
struct From<client::Free> : FromTuple<client::Free, client::Buffer> {};
template <>
struct From<client::FileTransfer>
    : FromTuple<client::FileTransfer, client::FileTransfer::Direction, client::File, uint64_t,
                client::Buffer, uint64_t, uint64_t> {};
template <>
struct From<client::CudaStream> : FromTuple<client::CudaStream, void*, int> {};
template <typename Byte>
struct From<std::span<Byte>> : FromTuple<std::span<Byte>, Byte*, size_t> {};
template <>
struct From<client::TensorView> : FromTuple<client::TensorView, std::string, client::DataType,
                                            std::vector<int64_t>, std::span<const std::byte>> {};
template <>
struct From<std::monostate> : FromTuple<std::monostate> {};

// Structures become tuples of their fields, in order. Failures raise shunter.Error.
Object ToPython(const absl::Status& status);
Object ToPython(const std::string& text);
Object ToPython(client::DataType type);
Object ToPython(const client::Tensor& tensor);
inline Object ToPython(Object object) { return object; }
Object ToPython(const client::Resolution& resolution);
Object ToPython(const client::MappedMemory& memory);
Object ToPython(const client::ExportedMemory& memory);
Object ToPython(const client::Device& device);
Object ToPython(const client::DeviceList& list);
Object ToPython(const std::pair<const std::string, std::string>& pair);
Object ToPython(const client::Dimension& dimension);
Object ToPython(const client::Parameter& parameter);
Object ToPython(const client::Signature& signature);
Object ToPython(const client::ModuleInfo& module);

template <std::integral T>
Object ToPython(T value) {
  if constexpr (std::same_as<T, bool>) {
    return Own(PyBool_FromLong(value));
  } else if constexpr (std::is_signed_v<T>) {
    return Own(PyLong_FromLongLong(value));
  } else {
    return Own(PyLong_FromUnsignedLongLong(value));
  }
}

template <Opaque T>
Object ToPython(const T& value) {
  auto copy = std::make_unique<T>(value);
  Object capsule = Own(PyCapsule_New(copy.get(), typeid(T).name(), [](PyObject* dying) {
    std::default_delete<T>()(static_cast<T*>(PyCapsule_GetPointer(dying, typeid(T).name())));
  }));
  std::ignore = copy.release();
  return capsule;
}

template <typename Range>
  requires requires(const Range& range) { range.get_allocator(); }
Object ToPython(const Range& values) {
  Object tuple = Own(PyTuple_New(static_cast<Py_ssize_t>(values.size())));
  Py_ssize_t next = 0;
  for (const auto& value : values) PyTuple_SetItem(tuple.get(), next++, ToPython(value).release());
  return tuple;
}

template <typename T>
Object ToPython(const absl::StatusOr<T>& result) {
  return result.ok() ? ToPython(*result) : ToPython(result.status());
}

template <typename... Fields>
Object Tuple(const Fields&... fields) {
  return Own(PyTuple_Pack(sizeof...(fields), ToPython(fields).get()...));
}

}  // namespace shunter::python
