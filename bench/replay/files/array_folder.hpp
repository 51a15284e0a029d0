// The arrays of a case, each checked against the shape that the rest of the case implies.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "arrays/array.hpp"
#include "common/text.hpp"

namespace hmoe::replay {

using bench::array;
using bench::extents;
using bench::to_text;

/// In a wanted shape: whatever the file has.
inline constexpr std::int64_t any_extent = -1;

/// An array NAME is NAME.npy or NAME.safetensors. `meaning` spells a wanted shape for messages, as "[tokens,
/// experts]".
class array_folder {
 public:
  explicit array_folder(std::filesystem::path path);

  /// Refuses a folder that has the array only in a form that is not read, such as NAME.npz.
  bool has(const std::string& name) const;
  /// For an array whose absence would change the results unseen. This also refuses a folder that has it only
  /// under a longer name, such as attention_mask.npy for mask.
  bool has_optional(const std::string& name) const;

  template <class T>
  array<T> read(const std::string& name, const extents& wanted, const char* meaning) {
    array<T> data = load<T>(name);
    // A bias saved as (1, experts) is still a list.
    if (wanted.size() == 1 && std::ssize(data.values) == wanted[0] && without_ones(data.shape).size() <= 1) {
      data.shape = wanted;
    }
    require_shape(std::ranges::equal(data.shape, wanted, fits), name, data.shape, wanted, meaning);
    return data;
  }

  /// Reads an array whose leading dimensions are the tokens, and gives it with those flattened. The first
  /// such array sets the tokens. `rest` is the shape of one token's part.
  template <class T>
  array<T> read_per_token(const std::string& name, const extents& rest, const char* meaning) {
    array<T> data = load<T>(name);
    extents wanted{first_name_.empty() ? any_extent : tokens()};
    wanted.insert(wanted.end(), rest.begin(), rest.end());
    require_shape(data.shape.size() >= rest.size(), name, data.shape, wanted, meaning);
    const auto split = data.shape.end() - std::ssize(rest);
    const extents leading = without_ones({data.shape.begin(), split});
    extents flat{product(leading)};
    flat.insert(flat.end(), split, data.shape.end());
    require_shape(std::ranges::equal(flat, wanted, fits), name, data.shape, wanted, meaning);

    if (first_name_.empty()) {
      first_name_ = name;
      batch_ = leading;
    }
    // [sequence, batch] has as many tokens as [batch, sequence], in another order.
    require(leading.size() <= 1 || batch_.size() <= 1 || leading == batch_, name, "has its tokens as ",
            to_text(leading), ", but ", file_of(first_name_), " has them as ", to_text(batch_), ".");
    data.shape = flat;
    return data;
  }

  std::int64_t tokens() const { return product(batch_); }

  std::string file_of(const std::string& name) const;
  /// The folder's files that hold arrays, in any format; and those of them that have not been read.
  std::vector<std::string> array_files() const;
  std::vector<std::string> unread_files() const;
  /// For a case without a mask: refuses an unread array that is a mask by its contents, whatever its name.
  void refuse_unread_mask() const;
  /// The shape and checksum of each array that has been read, by name.
  const std::map<std::string, std::string>& contents() const { return contents_; }

  template <class... Parts>
  void require(bool holds, const std::string& name, const Parts&... parts) const {
    if (!holds) bench::refuse((path_ / file_of(name)).string(), " ", parts...);
  }

 private:
  static bool fits(std::int64_t extent, std::int64_t wanted) {
    return wanted == any_extent || extent == wanted;
  }
  static std::int64_t product(const extents& shape) {
    return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
  }
  static extents without_ones(extents shape) {
    std::erase(shape, 1);
    return shape;
  }

  /// Those of NAME.npy and NAME.safetensors that are there.
  std::vector<std::string> files_of(const std::string& name) const;
  void refuse_unread(const std::string& file, const std::string& name) const;

  template <class T>
  array<T> load(const std::string& name) {
    const std::vector<std::string> files = has(name) ? files_of(name) : std::vector{file_of(name)};
    array<T> data;
    for (const std::string& file : files) {
      data = bench::read_array<T>(path_ / file);
      const std::string content = to_text(data.shape) + " with " + bench::checksum(data.values);
      require(contents_.try_emplace(name, content).first->second == content, name, "and ", file,
              " hold different arrays; remove one of them.");
    }
    return data;
  }

  void require_shape(bool holds, const std::string& name, const extents& shape, const extents& wanted,
                     const char* meaning) const {
    std::string sizes;
    for (const std::int64_t extent : wanted) {
      sizes += (sizes.empty() ? "" : ", ") + (extent == any_extent ? "any" : std::to_string(extent));
    }
    require(holds, name, "has the shape ", to_text(shape), "; it must be ", meaning, ", which is [", sizes,
            "].");
  }

  std::filesystem::path path_;
  std::vector<std::string> files_;
  std::map<std::string, std::string> contents_;
  std::string first_name_;
  extents batch_;
};

}  // namespace hmoe::replay
