// Hands a window's block to the other threads of the process.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include <hmoe/detail/core/process.hpp>
#include <hmoe/detail/core/random_word.hpp>
#include <hmoe/detail/values/require.hpp>

namespace hmoe::detail {

template <class Block>
class block_registry {
 public:
  /// Lists a block for the length of a handshake. A thread that comes late, after its peer gave up, finds
  /// nothing rather than freed memory.
  class entry {
   public:
    explicit entry(const std::shared_ptr<Block>& block) {
      const std::lock_guard lock(get().mutex_);
      get().blocks_[ticket_] = block;
    }
    entry(const entry&) = delete;
    entry& operator=(const entry&) = delete;
    ~entry() {
      const std::lock_guard lock(get().mutex_);
      get().blocks_.erase(ticket_);
    }

    std::uint64_t ticket() const { return ticket_; }

   private:
    std::uint64_t ticket_ = random_word();
  };

  static std::shared_ptr<Block> find(std::uint64_t ticket) {
    const std::lock_guard lock(get().mutex_);
    const auto found = get().blocks_.find(ticket);
    if (found == get().blocks_.end()) fail(errc::backend, "a thread withdrew its window.");
    return found->second;
  }

  /// Equal for the threads that share this registry. A process id may repeat across containers.
  static std::uint64_t process_identity() { return get().identity_; }

 private:
  static block_registry& get() { return process_wide<block_registry>(); }

  std::uint64_t identity_ = random_word();
  std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<Block>> blocks_;
};

}  // namespace hmoe::detail
