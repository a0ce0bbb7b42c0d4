#include "server/module/host_commands.h"

#include <algorithm>

#include "base/status.h"
#include "server/module/checks.h"
#include "server/module/invalid.h"
#include "server/module/operands.h"

namespace shunter::module {

absl::StatusOr<Attachments> ListAttachments(const v1::EntryPoint& entry_point) {
  Attachments attachments;
  for (const v1::Program& program : entry_point.programs()) {
    for (const auto& [command, number] : ListCommands(program)) {
      const v1::FileTransfer* transfer = FileTransferOf(*command);
      if (transfer == nullptr && !command->host_call().has_callback()) continue;
      const std::string& name = transfer ? transfer->file() : command->host_call().callback();
      const AttachmentKind kind = transfer ? AttachmentKind::kFile : AttachmentKind::kCallback;
      if (attachments.emplace(name, kind).first->second != kind) {
        return Invalid(Quote(name), " names both a file and a callback");
      }
    }
  }
  if (attachments.size() <= kMaxAttachments) return attachments;
  return Invalid("it names ", attachments.size(), " files and callbacks; the limit is ",
                 kMaxAttachments);
}

absl::Status CheckHostCall(const v1::HostCall& call, const v1::Kernel* plugin) {
  RETURN_IF_ERROR(CheckCount("tensor", call.read_size() + call.write_size(), 0, kMaxHostTensors));
  if (call.timeout_milliseconds() > kMaxHostMilliseconds) {
    return Invalid("timeout_milliseconds is ", call.timeout_milliseconds(), "; the limit is ",
                   kMaxHostMilliseconds);
  }
  if (call.has_callback()) return WithContext(CheckPublicName(call.callback()), "callback");
  if (!call.has_plugin()) return Invalid("it names neither a callback nor a plugin");
  if (plugin == nullptr) return Invalid("no kernel is named ", Quote(call.plugin()));
  if (std::ranges::count(plugin->code(), v1::Code::ELF, &v1::Code::format) > 0) {
    return absl::OkStatus();
  }
  return Invalid("kernel ", Quote(call.plugin()), " has no code for cpu, which a plugin needs");
}

}  // namespace shunter::module
