// Python functions as the C++ client's callbacks.
#pragma once

#include "clients/python/native/convert.h"

namespace shunter::python {

// `answer` gets one argument for each tensor, read ones first: its type, its shape, and an object
// that lends its bytes and keeps them mapped. It returns None, or a failure's text as bytes.
client::HostFunction ToHostFunction(PyObject* answer);

// For the interpreter's exit, after which no thread may ask for the GIL. Later calls fail.
absl::Status StopCallbacks();

}  // namespace shunter::python
