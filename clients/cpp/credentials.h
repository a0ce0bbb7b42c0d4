#pragma once

#include <grpcpp/channel.h>

#include <memory>
#include <string>

#include "shunter/client.h"

namespace shunter::client::internal {

// A channel that shows `given`, as filled in from the environment, on every call. `target` is
// `address` as gRPC spells it.
absl::StatusOr<std::shared_ptr<grpc::Channel>> CreateChannel(
    const std::string& address, const std::string& target, const grpc::ChannelArguments& arguments,
    const Credentials& given);

}  // namespace shunter::client::internal
