// What handles have in common.

#include "base/status.h"
#include "clients/cpp/connection.h"
#include "shunter/client.h"

namespace shunter::client {
namespace {

using internal::RequestFor;
using internal::Stub;

absl::StatusOr<std::string> GrantTo(const internal::Resource& resource, bool may_signal,
                                    const Patience& patience) {
  auto request = RequestFor<v1::GrantRequest>(resource);
  request.set_handle(resource.handle);
  request.set_may_signal(may_signal);
  ASSIGN_OR_RETURN(const v1::GrantResponse response,
                   resource.connection->channel().Unary(&Stub::AsyncGrant, request, patience));
  return response.token();
}

}  // namespace

absl::Status Handle::Release(const Patience& patience) const {
  internal::Connection& connection = *resource_->connection;
  RETURN_IF_ERROR(connection.Flush(resource_->handle, patience));
  auto request = RequestFor<v1::ReleaseRequest>(*resource_);
  request.set_handle(resource_->handle);
  RETURN_IF_ERROR(connection.channel().Unary(&Stub::AsyncRelease, request, patience).status());
  resource_->released = true;
  return absl::OkStatus();
}

absl::StatusOr<std::string> Buffer::Grant(const Patience& patience) const {
  return GrantTo(resource(), false, patience);
}

absl::StatusOr<std::string> Timeline::Grant(bool may_signal, const Patience& patience) const {
  return GrantTo(resource(), may_signal, patience);
}

}  // namespace shunter::client
