#pragma once

#include <filesystem>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "google/protobuf/text_format.h"
#include "server/module/verifier.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// A manifest read from protobuf's text format, which remembers where its parts were written.
class TextManifest {
 public:
  // Accepts UTF-8, or UTF-16 with a byte order mark, and any kind of line ending.
  static absl::StatusOr<TextManifest> Read(const std::filesystem::path& path);

  const v1::Manifest& message() const { return message_; }

  // Puts the file and the line of the part that `way` leads to before a failure's message.
  absl::Status At(std::span<const Step> way, const absl::Status& status) const;

 private:
  using Locations = google::protobuf::TextFormat::ParseInfoTree;

  std::filesystem::path path_;
  v1::Manifest message_;
  std::unique_ptr<Locations> locations_ = std::make_unique<Locations>();
};

}  // namespace shunter::module
