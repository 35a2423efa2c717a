#include "server/store/objects/file_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/str_replace.h"
#include "attnd/kernels/status_macros.h"
#include "server/base/file_descriptor.h"
#include "server/base/refusal.h"

namespace attnd {
namespace {

namespace fs = std::filesystem;

constexpr char kUnfinished[] = "unfinished";
// Replicas that run as different users share a volume through its group, whatever their umask.
constexpr mode_t kFileMode = 0660;
constexpr mode_t kFolderMode = S_ISGID | 0770;

// The message names no path, since a caller may read it.
absl::Status FileFailure(const char* doing, int error = errno) {
  const std::string why = std::generic_category().message(error);
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
    return WithRetryDelay(Refuse(reason::kStoreFull, "the store is full: ", doing, ": ", why),
                          absl::InfiniteDuration());
  }
  return Refuse(reason::kStoreFailed, "the store failed: ", doing, ": ", why);
}

// Another replica has removed the file. NFS says so with ESTALE.
bool IsGone(int error) { return error == ENOENT || error == ESTALE; }

absl::Status MakeFolder(const fs::path& path) {
  if (mkdir(path.c_str(), kFolderMode) == 0) {
    chmod(path.c_str(), kFolderMode);  // Some volumes have no modes.
    return absl::OkStatus();
  }
  return errno == EEXIST || IsGone(errno) ? absl::OkStatus() : FileFailure("making a folder");
}

// Makes the folder's entries durable. A folder that another replica has removed had none.
absl::Status SyncFolder(const fs::path& path) {
  const FileDescriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if ((folder.valid() && fsync(folder.get()) == 0) || IsGone(errno)) return absl::OkStatus();
  return FileFailure("syncing a folder");
}

// Returns the names in a folder, and none if the folder is gone.
absl::StatusOr<std::vector<std::string>> NamesIn(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && !IsGone(error.value())) return FileFailure("listing a folder", error.value());
  return names;
}

class FileWriter final : public ObjectWriter {
 public:
  FileWriter(fs::path root, fs::path key, fs::path unfinished, FileDescriptor file)
      : root_(std::move(root)),
        key_(std::move(key)),
        unfinished_(std::move(unfinished)),
        file_(std::move(file)) {}
  ~FileWriter() override { unlink(unfinished_.c_str()); }

  absl::Status WritePart(int64_t /*index*/, int64_t offset,
                         std::span<const std::byte> data) override {
    while (!data.empty()) {
      const ssize_t written = pwrite(file_.get(), data.data(), data.size(), offset);
      if (written < 0 && errno == EINTR) continue;
      if (written < 0) return FileFailure("writing a file");
      data = data.subspan(written);
      offset += written;
    }
    return absl::OkStatus();
  }

  absl::Status Commit() override {
    if (fsync(file_.get()) != 0) return FileFailure("syncing a file");
    ATTND_RETURN_IF_ERROR(MoveIntoPlace());
    // Every folder on the way is synced, since another replica may have made it and not synced yet.
    for (fs::path folder = key_.parent_path(); !folder.empty(); folder = folder.parent_path()) {
      ATTND_RETURN_IF_ERROR(SyncFolder(root_ / folder));
    }
    return SyncFolder(root_);
  }

 private:
  absl::Status MoveIntoPlace() const {
    constexpr int kAttempts = 8;  // A deletion removes its folder if that is empty, even this one.
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      fs::path folder = root_;
      for (const fs::path& name : key_.parent_path()) {
        folder /= name;
        ATTND_RETURN_IF_ERROR(MakeFolder(folder));
      }
      if (rename(unfinished_.c_str(), (root_ / key_).c_str()) == 0) return absl::OkStatus();
      if (!IsGone(errno)) return FileFailure("renaming a file");
    }
    return Refuse(reason::kStoreFailed, "the store failed: the unfinished file is gone. ",
                  "The write may have taken longer than --store-abandon-time");
  }

  const fs::path root_;
  const fs::path key_;
  const fs::path unfinished_;
  const FileDescriptor file_;
};

class FileStore final : public ObjectStore {
 public:
  explicit FileStore(fs::path root) : root_(std::move(root)) {}

  absl::StatusOr<std::vector<Object>> List(const std::string& folder) override {
    // An empty list must not stand for a volume that is no longer there.
    if (access((root_ / kUnfinished).c_str(), F_OK) != 0) return FileFailure("finding its folder");
    std::vector<Object> objects;
    ATTND_RETURN_IF_ERROR(AddObjects(folder, objects));
    std::ranges::sort(objects, {}, &Object::key);
    return objects;
  }

  absl::Status Read(const std::string& key, int64_t offset, std::span<std::byte> to) override {
    return ReadBlocks(key, offset, to, std::ssize(to), [](auto) { return absl::OkStatus(); });
  }

  absl::Status ReadBlocks(const std::string& key, int64_t offset, std::span<std::byte> to,
                          int64_t block_bytes, BlockVisitor visit) override {
    const FileDescriptor file(open((root_ / key).c_str(), O_RDONLY | O_CLOEXEC));
    return ForEachBlock(to, block_bytes, [&](std::span<std::byte> block) {
      for (std::span<std::byte> left = block; !left.empty();) {
        const ssize_t got = file.valid() ? pread(file.get(), left.data(), left.size(), offset) : -1;
        if (got < 0 && errno == EINTR) continue;
        if (got < 0)
          return IsGone(errno) ? absl::NotFoundError(key) : FileFailure("reading a file");
        if (got == 0) return absl::DataLossError("it is shorter than its description says");
        left = left.subspan(got);
        offset += got;
      }
      return visit(block);
    });
  }

  absl::StatusOr<std::unique_ptr<ObjectWriter>> Write(const std::string& key,
                                                      int64_t /*parts*/) override {
    fs::path unfinished = root_ / kUnfinished / absl::StrReplaceAll(key, {{"/", "+"}});
    FileDescriptor file(
        open(unfinished.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kFileMode));
    if (!file.valid()) return FileFailure("creating a file");
    fchmod(file.get(), kFileMode);
    return std::make_unique<FileWriter>(root_, key, std::move(unfinished), std::move(file));
  }

  absl::Status Delete(const std::string& key) override {
    const fs::path path = root_ / key;
    // The object that replaces this one may be another replica's, and not yet durable.
    for (fs::path folder = fs::path(key).parent_path(); !folder.empty();
         folder = folder.parent_path()) {
      ATTND_RETURN_IF_ERROR(SyncFolder(root_ / folder));
    }
    if (unlink(path.c_str()) != 0 && !IsGone(errno)) return FileFailure("deleting a file");
    ATTND_RETURN_IF_ERROR(SyncFolder(path.parent_path()));
    rmdir(path.parent_path().c_str());  // It fails unless the folder is empty.
    return absl::OkStatus();
  }

  absl::Status AbandonWrites(KeyTest abandoned) override {
    ATTND_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(root_ / kUnfinished));
    for (const std::string& name : names) {
      if (!abandoned(absl::StrReplaceAll(name, {{"+", "/"}}))) continue;
      if (unlink((root_ / kUnfinished / name).c_str()) != 0 && !IsGone(errno)) {
        return FileFailure("deleting an unfinished file");
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::Status AddObjects(const std::string& folder, std::vector<Object>& to) const {
    const size_t before = to.size();
    ATTND_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(root_ / folder));
    for (const std::string& name : names) {
      struct stat file = {};
      if (lstat((root_ / folder / name).c_str(), &file) != 0) {
        if (!IsGone(errno)) return FileFailure("inspecting a file");
        if (name.find('.') == std::string::npos) continue;  // It was a folder.
        // The object that replaced it may have come after the folder was read.
        to.resize(before);
        return AddObjects(folder, to);
      }
      if (S_ISREG(file.st_mode)) to.push_back({folder + name, file.st_size});
      if (S_ISDIR(file.st_mode)) ATTND_RETURN_IF_ERROR(AddObjects(folder + name + "/", to));
    }
    return absl::OkStatus();
  }

  const fs::path root_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenFileStore(const std::string& folder) {
  std::error_code error;
  const fs::path root = (fs::absolute(folder, error) / "").parent_path();  // It ends in no slash.
  fs::path existing = root;  // The deepest folder that is there already.
  while (!error && !fs::exists(existing, error)) existing = existing.parent_path();
  if (!error) fs::create_directories(root.parent_path(), error);
  if (error) return FileFailure("making its folder", error.value());
  ATTND_RETURN_IF_ERROR(MakeFolder(root));
  ATTND_RETURN_IF_ERROR(MakeFolder(root / kUnfinished));
  for (fs::path made = root; made != existing; made = made.parent_path()) {
    ATTND_RETURN_IF_ERROR(SyncFolder(made.parent_path()));
  }
  return std::make_unique<FileStore>(root);
}

}  // namespace attnd
