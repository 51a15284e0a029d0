// Writes results so that no reader ever finds half of one.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace hmoe::replay {

/// Each file's name and bytes.
using output_files = std::map<std::string, std::string>;

/// Makes the folder if need be, and waits until no other process holds it.
class folder_lock {
 public:
  explicit folder_lock(const std::filesystem::path& folder);
  folder_lock(const folder_lock&) = delete;
  folder_lock& operator=(const folder_lock&) = delete;
  ~folder_lock();

 private:
  int descriptor_ = -1;
};

/// Makes the folder if need be, and writes every file under a temporary name. Only then does it remove the
/// `outdated` files and rename the new ones. If a write fails, the folder keeps the files that it had.
void write_files(const std::filesystem::path& folder, const output_files& files,
                 const std::vector<std::string>& outdated = {});

}  // namespace hmoe::replay
