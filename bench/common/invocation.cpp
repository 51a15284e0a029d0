#include "common/invocation.hpp"

#include <algorithm>
#include <sstream>

#include "common/rank_names.hpp"

namespace hmoe::bench {
namespace {

/// A description is a list of fields. No argument, path or message holds this character.
constexpr char end_of_field = '\0';

std::string spelled(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

/// Reads all ranks' descriptions side by side.
class field_reader {
 public:
  explicit field_reader(const std::vector<std::string>& descriptions)
      : streams_(descriptions.begin(), descriptions.end()) {}

  /// Each rank's next field, which is empty past its last.
  std::vector<std::string> next() {
    std::vector<std::string> fields(streams_.size());
    for (std::size_t rank = 0; rank < fields.size(); ++rank)
      std::getline(streams_[rank], fields[rank], end_of_field);
    return fields;
  }

 private:
  std::vector<std::istringstream> streams_;
};

std::optional<error> disagreement_on(const std::string& name, const std::vector<std::string>& values) {
  const std::string differences = name_differences(values);
  if (differences.empty()) return std::nullopt;
  return error(errc::disagreement, text("ranks disagree on ", name, ": ", differences, "."));
}

/// The lowest rank's. Each field is empty, or an error code's digit and then its text.
std::optional<error> first_mistake(const std::vector<std::string>& mistakes) {
  const auto first = std::ranges::find_if(mistakes, [](const std::string& said) { return !said.empty(); });
  if (first == mistakes.end()) return std::nullopt;
  const std::vector<int> alike = ranks_with(mistakes, *first);
  const std::string where = alike.size() == mistakes.size() ? "" : "on " + name_ranks(alike) + ", ";
  return error(static_cast<errc>(first->front() - '0'), where + first->substr(1));
}

}  // namespace

std::string describe(const invocation& mine) {
  std::string fields;
  const auto add = [&](const std::string& field) { fields += field + end_of_field; };
  add(mine.program);
  add(mine.mistake ? static_cast<char>('0' + static_cast<int>(mine.mistake->code())) + cause_of(*mine.mistake)
                   : "");
  for (const auto& entry : mine.settings.get_ref<const json::object_t&>()) {
    add(entry.first);
    add(entry.second.is_string() ? entry.second.get<std::string>() : spelled(entry.second));
  }
  add("");
  for (const auto& [flag, path] : mine.outputs) {
    add(flag);
    add(path.empty() ? "" : spelled(path));
  }
  return fields;
}

std::optional<error> first_difference(const std::vector<std::string>& descriptions) {
  field_reader fields(descriptions);
  if (auto found = disagreement_on("the program", fields.next())) return found;
  if (auto found = first_mistake(fields.next())) return found;
  for (const bool outputs : {false, true}) {
    while (true) {
      const std::vector<std::string> names = fields.next();
      if (!name_differences(names).empty()) {
        return error(errc::disagreement,
                     "ranks disagree on their options; are they built from one version of hmoe?");
      }
      if (names.front().empty()) break;
      std::vector<std::string> values = fields.next();
      if (outputs) {
        const std::string written = values.front().empty() ? "none" : values.front();
        std::ranges::replace(values, std::string(), written);
      }
      if (auto found = disagreement_on(names.front(), values)) return found;
    }
  }
  return std::nullopt;
}

}  // namespace hmoe::bench
