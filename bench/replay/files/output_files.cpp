#include "replay/files/output_files.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include "common/text.hpp"

namespace hmoe::replay {
namespace {

/// A folder beside the final files, so that renaming is atomic. It is removed with whatever is left in it.
class staging_folder {
 public:
  explicit staging_folder(const std::filesystem::path& parent)
      : path_(parent / bench::text(".partial-", getpid())) {
    std::error_code failure;
    std::filesystem::create_directories(path_, failure);
    if (failure) bench::refuse("cannot write to the folder ", parent.string(), ": ", failure.message(), ".");
  }
  staging_folder(const staging_folder&) = delete;
  staging_folder& operator=(const staging_folder&) = delete;
  ~staging_folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace

folder_lock::folder_lock(const std::filesystem::path& folder) {
  // Writing reports a folder that cannot be made. Some network file systems have no locks, and are written
  // without.
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  descriptor_ = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor_ >= 0) flock(descriptor_, LOCK_EX);
}

folder_lock::~folder_lock() {
  if (descriptor_ >= 0) close(descriptor_);
}

void write_files(const std::filesystem::path& folder, const output_files& files,
                 const std::vector<std::string>& outdated) {
  const staging_folder staging(folder);
  for (const auto& [name, bytes] : files) {
    const std::string target = (folder / name).string();
    if (std::filesystem::is_directory(target)) bench::refuse("cannot write ", target, ": it is a folder.");
    std::ofstream stream(staging / name, std::ios::binary);
    stream << bytes;
    stream.close();
    if (!stream) {
      throw error(errc::backend,
                  bench::text("cannot write ", target, ": ", std::generic_category().message(errno), "."));
    }
  }
  // All before the first rename, so that even a process that is killed here leaves no old file beside a new
  // one.
  for (const std::string& name : outdated) std::filesystem::remove(folder / name);
  for (const auto& [name, bytes] : files) std::filesystem::rename(staging / name, folder / name);
}

}  // namespace hmoe::replay
