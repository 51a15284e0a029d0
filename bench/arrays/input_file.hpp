// A file that the user gave, whose errors name it.
#pragma once

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>
#include <utility>

#include "common/text.hpp"

namespace hmoe::bench {

class input_file {
 public:
  explicit input_file(std::filesystem::path path) : path_(std::move(path)) {
    // Asking for the size first also refuses folders, and pipes that would block.
    std::error_code failure;
    left_ = static_cast<std::int64_t>(std::filesystem::file_size(path_, failure));
    require(!failure, "cannot be read: ", failure.message(), ".");
    stream_.open(path_, std::ios::binary);
    require(stream_.is_open(), "cannot be read: ", std::generic_category().message(errno), ".");
  }

  std::int64_t bytes_left() const { return left_; }

  /// Allocates only what the file holds. `what` completes "... needs N bytes".
  std::string read(std::int64_t bytes, const std::string& what) {
    require(bytes <= left_, "is truncated: ", what, " needs ", bytes, " bytes, but only ", left_, " remain.");
    std::string data(bytes, '\0');
    require(stream_.read(data.data(), bytes).good(), "could not be read to its end.");
    left_ -= bytes;
    return data;
  }

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) refuse(path_.string(), " ", parts...);
  }

 private:
  std::filesystem::path path_;
  std::ifstream stream_;
  std::int64_t left_ = 0;
};

}  // namespace hmoe::bench
