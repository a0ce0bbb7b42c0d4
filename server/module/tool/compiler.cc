#include "server/module/tool/compiler.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>

#include "abi_header.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/status.h"
#include "server/module/invalid.h"

namespace shunter::module {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxSourceSize = uint64_t{256} << 20;
constexpr uint64_t kMaxCompiledSize = uint64_t{1} << 30;

std::string Environment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

// Empty if there is none.
fs::path FindProgram(const std::string& name) {
  std::vector<std::string> directories = {""};
  if (name.find('/') == std::string::npos) {
    directories = absl::StrSplit(Environment("PATH", "/usr/bin:/bin"), ':');
  }
  for (const std::string& directory : directories) {
    const fs::path path = fs::path(directory) / name;
    std::error_code ignored;
    if (fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0) {
      return fs::absolute(path, ignored);
    }
  }
  return {};
}

absl::Status Run(CommandLine command, const fs::path& directory) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, directory.c_str());
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return SystemError("cannot run " + Quote(command[0]), error);
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return SystemError("cannot wait for the compiler", errno);
  }
  if (WIFSIGNALED(status)) return Invalid(Quote(command[0]), " died of signal ", WTERMSIG(status));
  if (status != 0) return Invalid(Quote(command[0]), " failed with status ", WEXITSTATUS(status));
  return absl::OkStatus();
}

absl::Status WriteText(const fs::path& path, const std::string& text) {
  std::ofstream file(path, std::ios::binary);
  file << text;
  file.close();
  return file ? absl::OkStatus() : absl::InternalError("cannot write " + Quote(path.native()));
}

// The compiler sees only fixed names, because nvcc passes its arguments through a shell, and so
// that the result does not depend on where the source lies.
absl::Status Stage(const fs::path& source, const fs::path& directory, const char* name) {
  ASSIGN_OR_RETURN(std::string text, ReadFile(source, kMaxSourceSize));
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::error_code error;
  fs::create_directories(directory / "include/shunter", error);
  const fs::path beside = error ? fs::path() : fs::absolute(source, error).parent_path();
  if (!error) fs::create_directory_symlink(beside, directory / "source", error);
  if (error) return SystemError("cannot prepare " + Quote(directory.native()), error.value());
  RETURN_IF_ERROR(WriteText(directory / "include/shunter/abi.h", kAbiHeader));
  return WriteText(
      directory / name,
      absl::StrCat("#line 1 \"", absl::CEscape(source.filename().native()), "\"\n", text));
}

}  // namespace

absl::StatusOr<CommandLine> FindCompiler(std::string_view target) {
  const char* variable = target == "cpu" ? "CC" : target == "cuda" ? "NVCC" : "GLSLC";
  const std::string setting = Environment(variable, absl::AsciiStrToLower(variable).c_str());
  if (const fs::path path = FindProgram(setting); !path.empty()) return CommandLine{path};
  CommandLine command = absl::StrSplit(setting, ' ', absl::SkipEmpty());
  if (!command.empty()) command[0] = FindProgram(command[0]);
  if (!command.empty() && !command[0].empty()) return command;
  return absl::NotFoundError(absl::StrCat("the compiler ", Quote(setting),
                                          " was not found; put it on PATH or set ", variable));
}

std::vector<std::string> DefaultCpuArchitectures() {
#if defined(__aarch64__)
  return {"aarch64"};
#else
  return {"x86-64", "x86-64-v3", "x86-64-v4"};
#endif
}

absl::StatusOr<std::vector<CompiledCode>> Compile(std::string_view target, const fs::path& source,
                                                  const std::string& architecture, bool warn) {
  ASSIGN_OR_RETURN(const CommandLine compiler, FindCompiler(target));
  std::string root = Environment("TMPDIR", "/tmp") + "/shunter-pack-XXXXXX";
  if (mkdtemp(root.data()) == nullptr) {
    const int error = errno;
    return SystemError("cannot create " + Quote(root), error);
  }
  const absl::Cleanup remove_root = [&] {
    std::error_code ignored;
    fs::remove_all(root, ignored);
  };
  // An #include "../x.h" looks beside the copy first, and must find nothing of anyone else's there.
  const fs::path directory = fs::path(root) / "1/2/3/4";

  std::vector<CompiledCode> results;
  const auto build = [&](v1::Code::Format format, const char* output,
                         const CommandLine& arguments) -> absl::Status {
    CommandLine command = compiler;
    command.insert(command.end(), {"-Iinclude", "-o", output});
    if (!warn) command.emplace_back("-w");
    command.insert(command.end(), arguments.begin(), arguments.end());
    RETURN_IF_ERROR(WithContext(Run(command, directory), "compiling for " + architecture));
    ASSIGN_OR_RETURN(std::string bytes, ReadFile(directory / output, kMaxCompiledSize));
    results.push_back({format, std::move(bytes)});
    return absl::OkStatus();
  };
  if (target == "cpu") {
    RETURN_IF_ERROR(Stage(source, directory, "shunter-kernel.c"));
    // -Bsymbolic keeps a kernel's own functions from being replaced by others of the same name.
    RETURN_IF_ERROR(
        build(v1::Code::ELF, "shunter-kernel.so",
              {"-march=" + (architecture == "aarch64" ? "armv8-a" : architecture), "-O3",
               "-fno-math-errno", "-fopenmp-simd", "-fPIC", "-shared", "-s", "-iquote", "source",
               "-Werror=implicit-function-declaration", "-Werror=return-type",
               "-Wl,--no-undefined,-Bsymbolic", "shunter-kernel.c", "-lm"}));
  } else if (target == "vulkan") {
    // #version must come first, so no #line can name a copy. SPIR-V keeps no paths.
    std::error_code error;
    const fs::path absolute = fs::absolute(source, error);
    if (!error) fs::create_directories(directory, error);
    if (error) return SystemError("cannot prepare " + Quote(directory.native()), error.value());
    if (fs::file_size(absolute, error) > kMaxSourceSize) {
      return Invalid("the source is over the limit of ", FormatBytes(kMaxSourceSize));
    }
    RETURN_IF_ERROR(build(v1::Code::SPIRV, "shunter-kernel.spv",
                          {"--target-env=" + architecture, "-fshader-stage=compute", absolute}));
  } else {
    RETURN_IF_ERROR(Stage(source, directory, "shunter-kernel.cu"));
    const std::string flag = "-arch=" + architecture;
    RETURN_IF_ERROR(build(v1::Code::PTX, "shunter-kernel.ptx",
                          {flag, "-Isource", "-ptx", "shunter-kernel.cu"}));
    RETURN_IF_ERROR(
        build(v1::Code::CUBIN, "shunter-kernel.cubin", {flag, "-cubin", "shunter-kernel.ptx"}));
  }
  return results;
}

}  // namespace shunter::module
