// Windows on the host: shared memory between processes, and plain memory between threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>

#include <hmoe/detail/comm/shared_segment.hpp>
#include <hmoe/detail/core/memory.hpp>
#include <hmoe/detail/core/sharing.hpp>
#include <hmoe/detail/host/backend.hpp>

namespace hmoe::detail {

struct host_sharing {
  static constexpr bool needs_probe = false;

  using handle = segment_name;

  class block {
   public:
    block(host_backend& /*backend*/, const block_terms& terms) : node_ranks_(terms.node_ranks) {
      if (terms.for_other_processes) {
        segment_ = std::make_unique<shared_segment>(terms.bytes, terms.named);
        // No neighbour has claimed its part yet, so a hopeless size is refused before any memory is taken.
        segment_->check_room(terms.node_bytes, node_ranks_);
      } else {
        // A peer's thread may be the last to let go, so this cannot come from the user's resource.
        plain_ = memory_block(std::pmr::new_delete_resource(), terms.bytes, "a window");
      }
    }
    std::byte* data() const { return segment_ ? segment_->data() : plain_.data(); }
    handle name() const { return segment_ ? segment_->name() : handle{}; }
    void close_name() {
      if (segment_) segment_->close_name();
    }
    void claim() {
      if (!segment_) return;
      segment_->claim([&](std::int64_t bytes) { segment_->check_room(bytes, node_ranks_); });
      segment_->close_file();
    }

   private:
    int node_ranks_;
    std::unique_ptr<shared_segment> segment_;
    memory_block plain_;
  };

  struct mapping : shared_segment {
    mapping(host_backend& /*backend*/, handle name) : shared_segment(name) {}
  };

  static void reach(host_backend& /*backend*/, handle /*name*/) {}
  static std::uint64_t queue_of(host_backend& /*backend*/) { return 0; }
};

}  // namespace hmoe::detail
