// A module that needs no compiler, for tests of what lies above the backends.
#pragma once

#include <sys/mman.h>

#include <string>

#include "base/file.h"
#include "google/protobuf/text_format.h"
#include "server/module/writer.h"
#include "tests/support/status_matchers.h"

namespace shunter::test {

// A message from its text form.
template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

// A module file. Its entry point copies x: u8[n] to y, and `weight`, of 4 bytes, to w. It stores
// the weight under two names.
inline UniqueFd CopierFile(const std::string& weight = "abcd", const std::string& target = "cpu") {
  auto manifest = Parse<module::v1::Manifest>(R"(
      name: "copier"
      weights { name: "weight" data { file: "weight" } }
      weights { name: "tied" data { file: "weight" } }
      entry_points {
        name: "forward"
        dimensions { name: "n" max: 1000000 }
        inputs { name: "x" type: U8 shape: "n" }
        outputs { name: "y" type: U8 shape: "n" }
        outputs { name: "w" type: U8 shape: "4" }
        programs {
          commands { copy { from { buffer: "x" } to { buffer: "y" } } }
          commands { copy { from { buffer: "tied" } to { buffer: "w" } } }
          commands { copy { from { buffer: "weight" } to { buffer: "w" } } }
        }
      })");
  manifest.mutable_entry_points(0)->mutable_programs(0)->add_targets(target);
  UniqueFd file(memfd_create("copier", MFD_CLOEXEC));
  EXPECT_OK(
      module::WriteModule(manifest, {{"weight", std::as_bytes(std::span(weight))}}, file.get()));
  return file;
}

}  // namespace shunter::test
