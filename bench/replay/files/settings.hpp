// Strict reading of a JSON file: every key must be known, and every value of the right kind.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace hmoe::replay {

/// One object of the file. A getter without a fallback requires its key, and null counts as absent. Errors
/// name the file and the key.
class settings {
 public:
  /// The file's top level. It may have a byte-order mark and comments.
  explicit settings(const std::filesystem::path& path);

  /// Refuses any other key.
  void allow_only(const std::vector<std::string>& keys) const;

  /// Without blanks, comments or the key `left_out`, and with its keys in order.
  std::string text_without(const std::string& left_out) const;

  bool has(const std::string& key) const;
  settings object(const std::string& key) const;
  bool flag(const std::string& key, std::optional<bool> fallback = {}) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  std::int64_t integer(const std::string& key, std::int64_t least, std::int64_t most,
                       std::optional<std::int64_t> fallback = {}) const;

  /// The value paired with the key's text.
  template <class T>
  T choice(const std::string& key, const std::vector<std::pair<std::string, T>>& choices) const {
    std::vector<std::string> names;
    names.reserve(choices.size());
    for (const auto& [name, value] : choices) names.push_back(name);
    return choices[index_among(key, names)].second;
  }

  /// Throws "FILE: KEY complaint".
  [[noreturn]] void refuse(const std::string& key, const std::string& complaint) const;

 private:
  const nlohmann::json& value(const std::string& key) const;
  std::size_t index_among(const std::string& key, const std::vector<std::string>& names) const;
  void require_value(bool holds, const std::string& key, const std::string& wanted) const;

  std::string file_;
  std::string prefix_;  ///< The keys that lead here, such as "gate.".
  std::shared_ptr<const nlohmann::json> object_;
};

}  // namespace hmoe::replay
