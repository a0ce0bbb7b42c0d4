// NVIDIA's libraries are opened at run time, so that one program runs with or without them.
#pragma once

#include <string>

#include "absl/status/statusor.h"

// For tables of functions that are listed once, as X(name). The second level of expansion turns a
// name into the versioned symbol that its header maps it to.
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define SHUNTER_DECLARE_FUNCTION(name) decltype(&::name) name = nullptr;
#define SHUNTER_SYMBOL_TEXT(name) #name
#define SHUNTER_FIND_FUNCTION(name) library.Find(SHUNTER_SYMBOL_TEXT(name), table.name);

namespace shunter::cuda {

// Never closed: these libraries keep threads and exit handlers of their own.
class SharedLibrary {
 public:
  // Looks in the folders of SHUNTER_CUDA_LIBRARY_PATH, then on the loader's path.
  explicit SharedLibrary(std::string name);

  template <typename Function>
  void Find(const char* symbol, Function*& function) {
    function = reinterpret_cast<Function*>(Find(symbol));
  }

  // The first failure to open the library or to find a function.
  const absl::Status& status() const { return status_; }

 private:
  void* Find(const char* symbol);

  std::string name_;
  void* handle_ = nullptr;
  absl::Status status_;
};

}  // namespace shunter::cuda
