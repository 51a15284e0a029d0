#include "replay/files/array_folder.hpp"

#include <array>
#include <cctype>
#include <sstream>

#include "common/text.hpp"

namespace hmoe::replay {
namespace {

constexpr std::array read_extensions{".npy", ".safetensors"};
constexpr std::array array_extensions{".npy", ".safetensors", ".npz", ".pt",   ".pth",
                                      ".pkl", ".pickle",      ".h5",  ".hdf5", ".mat"};
/// These may hold anything, so they count only under an array's very name.
constexpr std::array general_extensions{"",     ".bin", ".raw",  ".dat", ".csv",
                                        ".tsv", ".txt", ".json", ".gz",  ".zip"};

std::string in_lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

template <class Extensions>
bool has_extension(const std::string& file, const Extensions& extensions) {
  const std::string extension = in_lower_case(std::filesystem::path(file).extension());
  return std::ranges::find(extensions, extension) != extensions.end();
}

/// Whether the word, or its plural, stands in the file's name between characters that are not letters.
bool has_word(const std::string& file, const std::string& word) {
  std::string letters = in_lower_case(file);
  std::ranges::replace_if(letters, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
  std::istringstream words(letters);
  for (std::string next; words >> next;) {
    if (next == word || next == word + "s" || next == word + "es") return true;
  }
  return false;
}

/// Whether the file has a value for each token, and they are 0 and one other value that masks use.
bool holds_a_mask(const std::filesystem::path& path, std::int64_t tokens) {
  // Additive masks use 10,000 or more. A true is 1, or 255 in some bytes.
  constexpr double least_additive_size = 1000;
  constexpr double full_byte = 255;
  // Far more than one array's header takes.
  constexpr std::uintmax_t header_bytes = 1 << 16;
  std::error_code unreadable;
  if (std::filesystem::file_size(path, unreadable) > tokens * sizeof(double) + header_bytes) return false;
  std::vector<double> values;
  try {
    values = bench::read_array<double>(path).values;
  } catch (const error&) {
    return false;  // what cannot be read is only noted as unused
  }
  if (std::ssize(values) != tokens || std::erase(values, 0.0) == 0 || values.empty()) return false;
  const double other = values.front();
  return std::ranges::count(values, other) == std::ssize(values) &&
         (other == 1 || other == full_byte || other <= -least_additive_size);
}

}  // namespace

array_folder::array_folder(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code failure;
  // A dangling link is listed too, so that reading it gives an error.
  for (const auto& entry : std::filesystem::directory_iterator(path_, failure)) {
    const std::string file = entry.path().filename();
    if (!file.starts_with('.')) files_.push_back(file);  // archives from macOS add a ._NAME for each file
  }
  if (failure) bench::refuse(path_.string(), " cannot be listed: ", failure.message(), ".");
  std::ranges::sort(files_);
}

bool array_folder::has(const std::string& name) const {
  if (!files_of(name).empty()) return true;
  for (const std::string& file : files_) {
    if (in_lower_case(file.substr(0, file.find('.'))) == name &&
        (has_extension(file, array_extensions) || has_extension(file, general_extensions)))
      refuse_unread(file, name);
  }
  return false;
}

bool array_folder::has_optional(const std::string& name) const {
  if (has(name)) return true;
  for (const std::string& file : array_files()) {
    if (has_word(file, name)) refuse_unread(file, name);
  }
  return false;
}

std::string array_folder::file_of(const std::string& name) const {
  const std::vector<std::string> files = files_of(name);
  return files.empty() ? name + read_extensions.front() : files.front();
}

std::vector<std::string> array_folder::array_files() const {
  std::vector<std::string> files = files_;
  std::erase_if(files, [](const std::string& file) { return !has_extension(file, array_extensions); });
  return files;
}

std::vector<std::string> array_folder::unread_files() const {
  std::vector<std::string> files = array_files();
  for (const auto& [name, content] : contents_) {
    for (const std::string& file : files_of(name)) std::erase(files, file);
  }
  return files;
}

void array_folder::refuse_unread_mask() const {
  // These say what else an array of zeros and ones is, such as the ids of two experts.
  constexpr std::array other_meanings{"id", "index", "label", "target", "weight", "count", "bias"};
  for (const std::string& file : unread_files()) {
    if (std::ranges::any_of(other_meanings, [&](const char* word) { return has_word(file, word); })) continue;
    if (!holds_a_mask(path_ / file, tokens())) continue;
    bench::refuse(
        (path_ / file).string(),
        " would be ignored, but it looks like a mask: it has one of two values for each token. Save "
        "it as mask.npy, with 1 for a real token and 0 for padding, or move it out of the case.");
  }
}

std::vector<std::string> array_folder::files_of(const std::string& name) const {
  std::vector<std::string> files;
  for (const char* extension : read_extensions) {
    if (std::ranges::binary_search(files_, name + extension)) files.push_back(name + extension);
  }
  return files;
}

void array_folder::refuse_unread(const std::string& file, const std::string& name) const {
  bench::refuse((path_ / file).string(), " would be ignored: only ", name, ".npy, from np.save, and ", name,
                ".safetensors are read. Save it as one of them, or move it out of the case.");
}

}  // namespace hmoe::replay
