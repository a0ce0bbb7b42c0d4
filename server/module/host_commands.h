// The rules for host calls and file transfers that need no shape.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

enum class AttachmentKind { kFile, kCallback };

using Attachments = std::map<std::string, AttachmentKind>;

// What a caller must attach, whichever program then runs.
absl::StatusOr<Attachments> ListAttachments(const v1::EntryPoint& entry_point);

// `plugin` is the kernel of that name, if there is one.
absl::Status CheckHostCall(const v1::HostCall& call, const v1::Kernel* plugin);

}  // namespace shunter::module
