#include "server/module/tool/pack_onnx.h"

#include <fcntl.h>

#include <algorithm>
#include <deque>

#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/onnx_import.h"
#include "server/module/tool/output_file.h"

namespace shunter::module {

absl::Status PackOnnx(const PackOptions& options, std::ostream& notes) {
  namespace fs = std::filesystem;
  if (std::ranges::any_of(options.targets, [](const auto& target) { return target != "cpu"; })) {
    return Invalid("an ONNX model runs only on cpu devices");
  }
  std::deque<Mapping> mappings;
  const auto map = [&](const fs::path& path) -> absl::StatusOr<std::span<const std::byte>> {
    if (std::error_code ignored; fs::equivalent(path, options.output, ignored)) {
      return Invalid("the output would overwrite the input ", Quote(path.native()));
    }
    ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(path, O_RDONLY | O_NONBLOCK));
    ASSIGN_OR_RETURN(const uint64_t size, FileSize(fd.get()));
    ASSIGN_OR_RETURN(mappings.emplace_back(),
                     Mapping::Shared(fd.get(), size, Mapping::Access::kRead));
    return mappings.back().bytes();
  };
  const std::string name = options.manifest.stem();
  OnnxSource source = {.name = name, .read = [&](const fs::path& location) {
                         return map(options.manifest.parent_path() / location);
                       }};
  ASSIGN_OR_RETURN(source.model, map(options.manifest));
  OutputFile output(options.output);
  RETURN_IF_ERROR(output.Create());
  std::vector<std::string> lines;
  RETURN_IF_ERROR(WithContext(ImportOnnx(source, output.fd(), lines).status(),
                              Quote(options.manifest.native())));
  for (const std::string& line : lines) notes << "warning: " << line << '\n';
  RETURN_IF_ERROR(output.Publish());
  notes << "packed " << Quote(name) << " for cpu\n";
  return absl::OkStatus();
}

}  // namespace shunter::module
