// The calls that move bytes in chunks. Each has one thing in flight at a time, so none needs a
// lock.
#include <algorithm>

#include "server/api/reactors.h"

namespace shunter::api {
namespace {

class LoadModuleReactor : public Reactor<grpc::ServerReadReactor<v1::LoadModuleRequest>> {
 public:
  LoadModuleReactor(CallRecord call, v1::Module& response) : Reactor(call), response_(response) {
    StartRead(Marked(request_));
  }

 private:
  // An upload that is cut short ends up here too, and then fails verification.
  void OnReadDone(bool ok) override {
    const absl::Status status = ok ? Append() : CheckStreamEnded(request_);
    if (status.ok()) return ok ? StartRead(Marked(request_)) : Load();
    upload_.reset();
    End(status);
  }

  void OnCancel() override { *options_.cancelled = true; }

  absl::Status Append() {
    if (!upload_) RETURN_IF_ERROR(Begin());
    return upload_->Append(request_.data());
  }

  absl::Status Begin() {
    RETURN_IF_ERROR(HoldOffStop());
    options_.tenant = call().caller.tenant;
    options_.name = request_.name();
    options_.hold = !request_.session().empty();
    options_.device = request_.device();
    if (options_.hold) {
      ASSIGN_OR_RETURN(session_, call().FindSession(request_.session()));
    } else if (options_.name.empty()) {
      return absl::InvalidArgumentError("a module needs a name, or a session to hold it");
    }
    if (!options_.name.empty()) RETURN_IF_ERROR(control::CheckModuleName(options_.name));
    if (!options_.device.empty()) {
      RETURN_IF_ERROR(daemon().supervisor().Find(options_.device).status());
    }
    ASSIGN_OR_RETURN(upload_, daemon().services().catalog.BeginUpload());
    return absl::OkStatus();
  }

  void Load() {
    if (!upload_) return End(absl::InvalidArgumentError("the call held no module"));
    daemon().services().catalog.Load(std::move(upload_), options_, [this](auto loaded) {
      if (!loaded.ok()) return End(loaded.status());
      if (session_) session_->AdoptHold(loaded->id());
      response_ = *std::move(loaded);
      End(absl::OkStatus());
    });
  }

  v1::LoadModuleRequest request_;
  v1::Module& response_;
  control::Catalog::Options options_;
  std::shared_ptr<control::Session> session_;
  std::unique_ptr<control::Upload> upload_;
};

absl::StatusOr<std::shared_ptr<control::Buffer>> FindBuffer(const CallRecord& call,
                                                            const std::string& token,
                                                            uint64_t handle) {
  ASSIGN_OR_RETURN(const auto session, call.FindSession(token));
  return session->FindBuffer(handle);
}

class UploadReactor : public Reactor<grpc::ServerReadReactor<v1::UploadRequest>> {
 public:
  UploadReactor(CallRecord call, v1::UploadResponse& response)
      : Reactor(call), response_(response) {
    StartRead(Marked(request_));
  }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return End(Conclude());
    if (const absl::Status status = Write(); !status.ok()) End(status);
  }

  absl::Status Conclude() const {
    RETURN_IF_ERROR(CheckStreamEnded(request_));
    return buffer_ ? absl::OkStatus() : absl::InvalidArgumentError("the call held no data");
  }

  absl::Status Write() {
    if (!buffer_) {
      ASSIGN_OR_RETURN(buffer_, FindBuffer(call(), request_.session(), request_.buffer()));
      start_ = request_.offset();
      HoldOffStop().IgnoreError();
    }
    const uint64_t offset = start_ + response_.size();
    response_.set_size(response_.size() + request_.data().size());
    RETURN_IF_ERROR(buffer_->CheckRange(start_, response_.size()));
    buffer_->Write(offset, request_.data(), [this](const absl::Status& status) {
      status.ok() ? StartRead(Marked(request_)) : End(status);
    });
    return absl::OkStatus();
  }

  v1::UploadRequest request_;
  v1::UploadResponse& response_;
  std::shared_ptr<control::Buffer> buffer_;
  uint64_t start_ = 0;
};

class DownloadReactor : public Reactor<grpc::ServerWriteReactor<v1::DownloadResponse>> {
 public:
  DownloadReactor(CallRecord call, const v1::DownloadRequest& request)
      : Reactor(call), offset_(request.offset()), left_(request.size()) {
    auto buffer = FindBuffer(call, request.session(), request.buffer());
    const absl::Status status =
        buffer.ok() ? (*buffer)->CheckRange(offset_, left_) : buffer.status();
    if (!status.ok()) {
      End(status);
      return;
    }
    buffer_ = *std::move(buffer);
    // During a drain, results can still be fetched for as long as the session lasts.
    HoldOffStop().IgnoreError();
    ReadNext();
  }

 private:
  // Under gRPC's default limit on what a client receives.
  static constexpr uint64_t kChunkBytes = 1 << 20;

  void OnWriteDone(bool ok) override {
    ok ? ReadNext() : End(absl::CancelledError("the client has gone"));
  }

  void ReadNext() {
    if (left_ == 0) return End(absl::OkStatus());
    const uint64_t size = std::min(left_, kChunkBytes);
    left_ -= size;
    buffer_->Read(
        std::exchange(offset_, offset_ + size), size, *response_.mutable_data(),
        [this](const absl::Status& status) { status.ok() ? StartWrite(&response_) : End(status); });
  }

  v1::DownloadResponse response_;
  std::shared_ptr<control::Buffer> buffer_;
  uint64_t offset_;
  uint64_t left_;
};

}  // namespace

grpc::ServerReadReactor<v1::LoadModuleRequest>* LoadModule(CallRecord call, v1::Module& response) {
  return MakeReactor<LoadModuleReactor>(call, response);
}

grpc::ServerReadReactor<v1::UploadRequest>* Upload(CallRecord call, v1::UploadResponse& response) {
  return MakeReactor<UploadReactor>(call, response);
}

grpc::ServerWriteReactor<v1::DownloadResponse>* Download(CallRecord call,
                                                         const v1::DownloadRequest& request) {
  return MakeReactor<DownloadReactor>(call, request);
}

}  // namespace shunter::api
