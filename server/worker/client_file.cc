#include "server/worker/client_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "absl/strings/str_cat.h"

namespace shunter::worker {
namespace {

absl::Status WriteAt(int fd, uint64_t position, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t size =
        TEMP_FAILURE_RETRY(pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(position)));
    if (size <= 0) return SystemError("cannot write", size == 0 ? ENOSPC : errno);
    position += size;
    bytes = bytes.subspan(size);
  }
  return absl::OkStatus();
}

absl::Status CheckTransfer(bool allowed, const char* purpose, uint64_t position, uint64_t size) {
  if (!allowed)
    return absl::InvalidArgumentError(absl::StrCat("the file is not open for ", purpose));
  if (position <= INT64_MAX - size) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("position ", position, " is past the end of any file"));
}

// The kernel says only "Invalid argument".
absl::Status ExplainDirect(absl::Status status, int fd, uint64_t position, uint64_t size) {
  constexpr uint64_t kLargestBlock = 4096;
  if (status.ok() || absl::IsOutOfRange(status) || (position | size) % kLargestBlock == 0 ||
      (fcntl(fd, F_GETFL) & O_DIRECT) == 0) {
    return status;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "the file is open with O_DIRECT, so positions and sizes must be multiples of its block "
      "size: ",
      status.message()));
}

// Between the file and the first `size` bytes of the loan.
Outcome StartPiece(Background& background, const std::shared_ptr<const ClientFile>& file,
                   bool writes, uint64_t position, const Loans::Loan& loan, uint64_t size) {
  const auto transfer = [=, bytes = loan->pages.bytes().first(size)] {
    const int fd = file->fd->get();
    const auto writing =
        writes ? std::unique_lock(*file->order) : std::unique_lock<std::shared_mutex>();
    const auto reading =
        writes ? std::shared_lock<std::shared_mutex>() : std::shared_lock(*file->order);
    const absl::Status status = writes ? WriteAt(fd, position, bytes) : ReadAt(fd, position, bytes);
    return WithContext(ExplainDirect(status, fd, position, size),
                       absl::StrCat(size, " bytes at position ", position));
  };
  return background.RunWithin(Background::Kind::kFiles, ClientFile::kPatience, transfer, loan);
}

}  // namespace

absl::StatusOr<ClientFile> ClientFile::Adopt(std::shared_ptr<const UniqueFd> fd) {
  struct stat status = {};
  const int flags = fcntl(fd->get(), F_GETFL);
  if (flags < 0 || fstat(fd->get(), &status) != 0) return SystemError("cannot use the file", errno);
  if ((!S_ISREG(status.st_mode) && !S_ISBLK(status.st_mode)) || (flags & O_PATH) != 0) {
    return absl::InvalidArgumentError(
        "the fd is not that of a regular file, a memfd or a block device");
  }
  if ((flags & O_APPEND) != 0) {
    return absl::InvalidArgumentError("the file is open for appending, which ignores positions");
  }
  const int mode = flags & O_ACCMODE;
  return ClientFile{std::move(fd), mode != O_WRONLY, mode != O_RDONLY};
}

Task ReadFromFile(Performer& performer, std::shared_ptr<const ClientFile> file, uint64_t position,
                  hal::Span to) {
  CO_RETURN_IF_ERROR(CheckTransfer(file->readable, "reading", position, to.size));
  const Services& services = performer.services;
  for (uint64_t done = 0; done < to.size; done += ClientFile::kPieceBytes) {
    const uint64_t size = std::min(ClientFile::kPieceBytes, to.size - done);
    CO_ASSIGN_OR_RETURN(const Loans::Loan loan,
                        co_await performer.steps.Await(services.loans.OnHost(size)));
    const Outcome read = StartPiece(services.background, file, false, position + done, loan, size);
    // The piece before goes to the device meanwhile.
    CO_RETURN_IF_ERROR(co_await performer.Step());
    CO_RETURN_IF_ERROR((co_await performer.steps.Await(read, "a file to be read")).status());
    performer.Add(
        hal::Transfer{{loan->memory.get(), 0, size}, {to.memory, to.offset + done, size}});
    performer.Hold(loan);
  }
  co_return absl::OkStatus();
}

Task WriteToFile(Performer& performer, std::shared_ptr<const ClientFile> file, uint64_t position,
                 hal::Span from) {
  CO_RETURN_IF_ERROR(CheckTransfer(file->writable, "writing", position, from.size));
  constexpr const char* kWhat = "a file to be written";
  const Services& services = performer.services;
  Outcome written;
  for (uint64_t done = 0; done < from.size; done += ClientFile::kPieceBytes) {
    const uint64_t size = std::min(ClientFile::kPieceBytes, from.size - done);
    CO_ASSIGN_OR_RETURN(const Loans::Loan loan,
                        co_await performer.steps.Await(services.loans.OnHost(size)));
    performer.Add(
        hal::Transfer{{from.memory, from.offset + done, size}, {loan->memory.get(), 0, size}});
    // The piece before goes to the file meanwhile.
    CO_RETURN_IF_ERROR(co_await performer.Step());
    if (written) CO_RETURN_IF_ERROR((co_await performer.steps.Await(written, kWhat)).status());
    written = StartPiece(services.background, file, true, position + done, loan, size);
  }
  if (written) CO_RETURN_IF_ERROR((co_await performer.steps.Await(written, kWhat)).status());
  co_return absl::OkStatus();
}

}  // namespace shunter::worker
