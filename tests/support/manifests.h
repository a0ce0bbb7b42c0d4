// Modules and files in memory.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "base/file.h"
#include "google/protobuf/text_format.h"
#include "server/module/container.h"
#include "server/module/needs.h"
#include "server/module/planner.h"
#include "server/module/writer.h"
#include "tests/support/status_matchers.h"

namespace shunter::module {

using Opened = absl::StatusOr<std::shared_ptr<const Module>>;

inline std::span<const std::byte> BytesOf(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline std::string_view TextOf(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <typename Result>
testing::AssertionResult Refused(const Result& result, const std::string& text = "") {
  return test::Fails(result, absl::StatusCode::kInvalidArgument, text);
}

inline UniqueFd FileHolding(std::string_view contents) {
  UniqueFd fd(memfd_create("module", MFD_CLOEXEC));
  EXPECT_OK(WriteAll(fd.get(), BytesOf(contents)));
  return fd;
}

inline Opened OpenBytes(std::string_view contents) {
  return Module::Open(FileHolding(contents).get(), Module::Checksum::kVerify);
}

inline v1::Manifest ParseManifest(const std::string& text) {
  v1::Manifest manifest;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &manifest)) << text;
  return manifest;
}

// What every test's manifest may name: "k.ptx", with the function k, and 4096 bytes of "w.bin".
inline Files StandardFiles() {
  static const std::string weight(4096, 'w');
  return {{"k.ptx", BytesOf(".visible .entry k() { ret; }")}, {"w.bin", BytesOf(weight)}};
}

inline Opened Build(const std::string& text, const Files& files = StandardFiles()) {
  return WriteModule(ParseManifest(text), files, FileHolding("").get());
}

inline std::string BuildBytes(const std::string& text, const Files& files = StandardFiles()) {
  const UniqueFd fd = FileHolding("");
  EXPECT_OK(WriteModule(ParseManifest(text), files, fd.get()));
  return ReadFile("/proc/self/fd/" + std::to_string(fd.get()), 1 << 24).value_or("");
}

// A file with a right header and checksum around any manifest and data at all.
inline std::string Seal(const std::string& manifest, std::string_view data) {
  Header header = {.manifest_size = manifest.size()};
  header.file_size = header.data_offset() + data.size();
  std::string file = std::string(sizeof header, '\0') + manifest;
  file.resize(header.data_offset());
  file += data;
  std::memcpy(file.data(), &header, sizeof header);
  header.checksum = ComputeChecksum(FileHolding(file).get(), file.size()).value();
  std::memcpy(file.data(), &header, sizeof header);
  return file;
}

// A manifest whose entry point maps x: f32[n,8] to y: f32[n,8] with `program` on cuda.
inline std::string WithProgram(const std::string& program) {
  return R"(name: "m"
    weights { name: "w" data { file: "w.bin" } }
    kernels { name: "k" code { format: PTX architecture: "sm_80" data { file: "k.ptx" } block: 32 } }
    entry_points {
      name: "forward"
      dimensions { name: "n" min: 0 max: 1000000000 }
      inputs { name: "x" type: F32 shape: ["n", "8"] }
      outputs { name: "y" type: F32 shape: ["n", "8"] }
      programs { targets: "cuda" )" +
         program + "}}";
}

// Every kind of command that needs the host, once, and scratch of every lifetime.
inline std::string EveryHostStep() {
  return WithProgram(R"text(
    scratch { name: "flag" size: "4" }
    scratch { name: "brief" size: "8" }
    scratch { name: "carried" size: "8" }
    scratch { name: "sized" size: "4 * count" }
    commands { fill { to { buffer: "brief" } } }
    commands { copy { from { buffer: "brief" size: "4" } to { buffer: "flag" } } }
    commands { read { name: "count" from { buffer: "x" type: I32 } } }
    commands { read { name: "unused" from { buffer: "x" type: U8 offset: "4" } } }
    commands { require { holds: "count > 0" message: "the count is not positive" } }
    commands { fill { to { buffer: "sized" } } }
    commands { while { condition { buffer: "flag" type: BOOL } cap: "n + 1"
      scratch { name: "own" size: "16" }
      body { fill { to { buffer: "own" } } }
      body { fill { to { buffer: "carried" } } } } }
    commands { if { condition { buffer: "flag" type: I16 offset: "2" }
      then { fill { to { buffer: "y" } } } } })text");
}

// A function with a hook, which the entry point fills, and a tile chain across the two.
inline std::string EveryCall() {
  const std::string whole = R"(type: F32 shape: ["n", "8"])";
  return WithProgram(R"text(
    scratch { name: "s" size: "n * 32" }
    commands { call { function: "f"
      inputs { buffer: "x" )text" +
                     whole + R"text( }
      outputs { buffer: "s" )text" +
                     whole + R"text( }
      splices { hook: "h" dimensions: "count"
        write { name: "v" type: F32 shape: "count" }
        commands { label: "own" dispatch { kernel: "k" grid: "count / 8"
          arguments { write { buffer: "v" } tile: "32" }
          arguments { i32: "count + n" } } } } } }
    commands { copy { from { buffer: "s" } to { buffer: "y" } } })text") +
         R"text(
    functions {
      name: "f"
      dimensions { name: "rows" min: 1 max: 100 }
      inputs { name: "a" type: F32 shape: ["rows", "8"] }
      outputs { name: "b" type: F32 shape: ["rows", "8"] }
      programs { targets: "cuda"
        scratch { name: "s" size: "rows * 32" }
        commands { dispatch { kernel: "k" grid: "rows"
          arguments { read { buffer: "a" } tile: "32" }
          arguments { write { buffer: "s" } tile: "32" } } }
        commands { hook { name: "h" write { buffer: "s" type: F32 shape: "rows * 8" } } }
        commands { dispatch { kernel: "k" grid: "rows"
          arguments { read { buffer: "s" } tile: "32" }
          arguments { read { buffer: "w" } }
          arguments { write { buffer: "b" } tile: "32" } } } } })text";
}

// Every kind of command for a device, once.
inline std::string EveryCommand() {
  return WithProgram(R"text(
    scratch { name: "s" size: "n * 32" }
    scratch { name: "t" size: "n * 32" }
    commands { fill { to { buffer: "s" } byte: 1 } }
    commands { copy { from { buffer: "x" } to { buffer: "t" } } }
    commands { label: "mix" dispatch { kernel: "k" grid: ["cdiv(n, 4)"]
      arguments { read { buffer: "t" } }
      arguments { write { buffer: "s" } }
      arguments { i32: "n" } } }
    commands { gemm {
      a { buffer: "s" type: F32 shape: ["n", "8"] }
      b { buffer: "w" type: F32 shape: ["8", "8"] strides: ["1", "8"] }
      bias { buffer: "w" offset: "256" type: F32 shape: ["8"] }
      out { buffer: "t" type: F32 shape: ["n", "8"] } activation: RELU } }
    commands { convolution {
      input { buffer: "t" type: F32 shape: ["n", "2", "2", "2"] }
      filter { buffer: "w" type: F32 shape: ["2", "2", "3", "3"] }
      out { buffer: "s" type: F32 shape: ["n", "2", "2", "2"] } padding: [1, 1] } }
    commands { attention {
      query { buffer: "s" type: F32 shape: ["n", "1", "2", "4"] }
      key { buffer: "t" type: F32 shape: ["n", "1", "2", "4"] }
      value { buffer: "x" type: F32 shape: ["n", "1", "2", "4"] }
      out { buffer: "y" type: F32 shape: ["n", "1", "2", "4"] } } })text");
}

inline absl::StatusOr<hal::Plan> PlanAt(const Module& module, const Shape& dimensions,
                                        Target target = {"cuda"}) {
  const EntryPoint& entry_point = module.entry_points().front();
  ASSIGN_OR_RETURN(const CallLayout layout, entry_point.LayoutAt(dimensions));
  return MakePlan(module, entry_point, layout, target);
}

}  // namespace shunter::module
