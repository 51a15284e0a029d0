// Windows on GPUs: CUDA IPC between processes, and peer access between threads.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include <hmoe/detail/core/deadline.hpp>
#include <hmoe/detail/core/deferred_release.hpp>
#include <hmoe/detail/core/sharing.hpp>
#include <hmoe/detail/cuda/backend.hpp>
#include <hmoe/detail/cuda/importer_list.hpp>

namespace hmoe::detail {

struct cuda_sharing {
  /// Behind an IOMMU or ACS, CUDA can report peer access while the writes are lost.
  static constexpr bool needs_probe = true;

  static constexpr int bus_id_bytes = 32;
  /// CUDA may cut a smaller allocation from a larger block, all of which an importer could then reach.
  static constexpr std::int64_t export_granularity = std::int64_t{2} << 20;

  struct handle {
    cudaIpcMemHandle_t memory;
    segment_name importers;
    int device;
    /// "domain:bus:device.function", since each process may number the GPUs in its own way.
    char bus_id[bus_id_bytes];
  };

  /// Ranks that destroy together are within this of each other.
  static constexpr time_span longest_wait{0.2};

  class block {
   public:
    // IPC exports whole cudaMalloc blocks, so this cannot come from the user's resource.
    block(cuda_backend& backend, const block_terms& terms)
        : name_{.memory = {}, .importers = {}, .device = backend.device(), .bus_id = {}} {
      if (terms.for_other_processes && terms.outlives_peers) {
        fail(errc::backend,
             "under run_with_recovery, GPUs of different processes use messages: CUDA leaves it undefined "
             "what "
             "a write does to the memory of a process that has died.");
      }
      deferred_releases::sweep(current_device());
      memory_ = std::make_shared<memory_block>(
          device_memory(),
          terms.for_other_processes ? round_up(terms.bytes, export_granularity) : terms.bytes, "a window");
      if (!terms.for_other_processes) return;
      check_cuda(cudaDeviceGetPCIBusId(name_.bus_id, bus_id_bytes, name_.device), "to query the GPU");
      check_cuda(cudaIpcGetMemHandle(&name_.memory, memory_->data()),
                 "to export memory to the node's other ranks");
      importers_ = std::make_shared<importer_list>(terms);
      name_.importers = importers_->name();
    }
    block(const block&) = delete;
    block& operator=(const block&) = delete;
    /// The last holder may be another GPU's thread, and a peer's process may still have it mapped.
    ~block() {
      const auto unmapped = [importers = importers_] { return !importers || importers->empty(); };
      poll_for(longest_wait, unmapped);
      deferred_releases::add({.held = std::move(memory_), .ready = unmapped, .device = name_.device});
      deferred_releases::sweep(current_device());
    }

    std::byte* data() const { return memory_->data(); }
    handle name() const { return name_; }
    void close_name() {
      if (importers_) importers_->close_name();
    }
    static void claim() {}

   private:
    std::shared_ptr<memory_block> memory_;
    handle name_;
    std::shared_ptr<importer_list> importers_;
  };

  class mapping {
   public:
    mapping(cuda_backend& backend, const handle& name) : importers_(name.importers) {
      int peer = 0;
      check_cuda(cudaDeviceGetByPCIBusId(&peer, name.bus_id),
                 "to find a neighbour's GPU, which must be visible to this process too");
      if (peer != backend.device()) check_link(backend.device(), peer);
      check_cuda(cudaIpcOpenMemHandle(&data_, name.memory, cudaIpcMemLazyEnablePeerAccess),
                 "to map a peer's memory, which needs peer access between the GPUs");
    }
    mapping(const mapping&) = delete;
    mapping& operator=(const mapping&) = delete;
    ~mapping() {
      if (cudaIpcCloseMemHandle(data_) != cudaSuccess) cudaGetLastError();
    }

    std::byte* data() const { return static_cast<std::byte*>(data_); }

   private:
    importer_list importers_;
    void* data_ = nullptr;
  };

  static std::uint64_t queue_of(cuda_backend& backend) {
    if (backend.stream() == cudaStreamPerThread) return 0;
    const cudaStream_t stream = backend.stream() == nullptr ? cudaStreamLegacy : backend.stream();
    return mix(reinterpret_cast<std::uintptr_t>(stream), backend.device()) | 1;
  }

  static void reach(cuda_backend& backend, const handle& name) {
    if (name.device == backend.device()) return;
    check_link(backend.device(), name.device);
    const cudaError_t status = cudaDeviceEnablePeerAccess(name.device, 0);
    if (status == cudaErrorPeerAccessAlreadyEnabled)
      cudaGetLastError();
    else
      check_cuda(status, "to enable peer access");
  }

 private:
  /// Ranks signal through flags in each other's memory, which CUDA orders only on links with native atomics.
  static void check_link(int device, int peer) {
    int reachable = 0;
    check_cuda(cudaDeviceCanAccessPeer(&reachable, device, peer), "to query peer access");
    if (reachable == 0) fail(errc::backend, "GPU ", device, " has no peer access to GPU ", peer, ".");
    int atomic = 0;
    check_cuda(cudaDeviceGetP2PAttribute(&atomic, cudaDevP2PAttrNativeAtomicSupported, device, peer),
               "to query peer access");
    if (atomic == 0)
      fail(errc::backend, "the link from GPU ", device, " to GPU ", peer,
           " has no native atomics, as NVLink has.");
  }
};

}  // namespace hmoe::detail
