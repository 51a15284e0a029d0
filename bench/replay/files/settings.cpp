#include "replay/files/settings.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "arrays/input_file.hpp"
#include "common/text.hpp"

namespace hmoe::replay {
namespace {

using json = nlohmann::json;

/// Far more than any settings need, and little enough to refuse a wrong file at once.
constexpr std::int64_t largest_settings_file = std::int64_t{1} << 20;
constexpr int deepest_nesting = 32;
/// Messages quote no more of the user's text than this.
constexpr std::size_t longest_quote = 240;

std::string shortened(const std::string& text) {
  return text.size() <= longest_quote ? text : text.substr(0, longest_quote) + "...";
}

/// In ASCII with escapes, so that invisible and look-alike characters show.
std::string quote(const json& value) { return shortened(value.dump(-1, ' ', true)); }

std::string listed(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

json parse_object(const std::filesystem::path& path) {
  bench::input_file file(path);
  file.require(file.bytes_left() <= largest_settings_file, "has ", file.bytes_left(), " bytes; the limit is ",
               largest_settings_file, ".");
  const std::string text = file.read(file.bytes_left(), "its text");
  file.require(text.find('\0') == std::string::npos,
               "holds zero bytes, as UTF-16 and binary files do; save it as UTF-8 text.");

  // The parser would let the last of two equal keys win in silence.
  std::vector<std::set<json>> keys_of_open_objects;
  const auto watch = [&](int depth, json::parse_event_t event, const json& parsed) {
    file.require(depth <= deepest_nesting, "nests more than ", deepest_nesting, " levels deep.");
    if (event == json::parse_event_t::object_start) keys_of_open_objects.emplace_back();
    if (event == json::parse_event_t::object_end) keys_of_open_objects.pop_back();
    if (event == json::parse_event_t::key) {
      file.require(keys_of_open_objects.back().insert(parsed).second, "has the key ", quote(parsed),
                   " twice.");
    }
    return true;
  };
  json parsed;
  try {
    parsed = json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const json::exception& failure) {
    const std::string cause = failure.what();
    file.require(false, "is not valid JSON:", shortened(cause.substr(cause.find(']') + 1)));
  }
  file.require(parsed.is_object(), "holds ", quote(parsed), "; it must hold an object.");
  return parsed;
}

}  // namespace

settings::settings(const std::filesystem::path& path)
    : file_(path.string()), object_(std::make_shared<const json>(parse_object(path))) {}

void settings::allow_only(const std::vector<std::string>& keys) const {
  for (const auto& entry : object_->items()) {
    if (std::ranges::find(keys, entry.key()) == keys.end())
      bench::refuse(file_, ": unknown key ", quote(prefix_ + entry.key()), "; the keys here are ",
                    listed(keys), ".");
  }
}

std::string settings::text_without(const std::string& left_out) const {
  json rest = *object_;
  rest.erase(left_out);
  return rest.dump();
}

bool settings::has(const std::string& key) const {
  return object_->contains(key) && !object_->at(key).is_null();
}

settings settings::object(const std::string& key) const {
  require_value(value(key).is_object(), key, "an object");
  settings inner = *this;
  inner.prefix_ += key + ".";
  inner.object_ = {object_, &value(key)};
  return inner;
}

bool settings::flag(const std::string& key, std::optional<bool> fallback) const {
  if (fallback && !has(key)) return *fallback;
  require_value(value(key).is_boolean(), key, "true or false");
  return value(key).get<bool>();
}

double settings::number(const std::string& key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  require_value(value(key).is_number(), key, "a number");
  return value(key).get<double>();
}

std::int64_t settings::integer(const std::string& key, std::int64_t least, std::int64_t most,
                               std::optional<std::int64_t> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const json& given = value(key);
  // 8.0 is as good as 8. A long double holds every 64-bit integer.
  const long double exact = given.is_number() ? given.get<long double>() : NAN;
  require_value(std::trunc(exact) == exact && least <= exact && exact <= most, key,
                bench::text("a whole number from ", least, " to ", most));
  return static_cast<std::int64_t>(exact);
}

void settings::refuse(const std::string& key, const std::string& complaint) const {
  bench::refuse(file_, ": ", prefix_, key, " ", complaint);
}

const json& settings::value(const std::string& key) const {
  if (!has(key)) refuse(key, "is missing.");
  return object_->at(key);
}

std::size_t settings::index_among(const std::string& key, const std::vector<std::string>& names) const {
  const json& given = value(key);
  const auto found = given.is_string() ? std::ranges::find(names, given.get<std::string>()) : names.end();
  require_value(found != names.end(), key, "one of " + listed(names));
  return found - names.begin();
}

void settings::require_value(bool holds, const std::string& key, const std::string& wanted) const {
  if (!holds) refuse(key, "is " + quote(value(key)) + "; it must be " + wanted + ".");
}

}  // namespace hmoe::replay
