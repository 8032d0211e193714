// Far memory for an accelerator: pinned host memory, which the device can address.
//
// A far storage's data pointer leads into the host's memory. Every tensor on it keeps its identity,
// and any kernel can use it there, only slowly.
#pragma once

#include <c10/core/Event.h>

#include "threads.h"

namespace retape {

// Noticing that code which the tape cannot see has taken a storage's address, and so may write to
// it. torch 2.13 has a hook for that. Without one, every storage counts as exposed.
class Exposure {
 public:
  template <class Storage = c10::StorageImpl>
  static constexpr bool kCanWatch = requires(Storage& storage) { storage.has_materializer(); };

  template <class Storage>
  static bool is_unexposed(const Storage& storage) {
    if constexpr (kCanWatch<Storage>) return storage.has_materializer();
    return false;
  }

  template <class Storage>
  static void set_watched(Storage& storage, bool watched) {
    if constexpr (kCanWatch<Storage>) {
      storage.clear_materializer();
      if (watched) storage.set_materializer(&note);
    }
  }

  // Python code takes an address, allocates a result, and only then launches its kernel.
  static bool is_recent(const c10::StorageImpl* storage) {
    auto matches = [&](const Event& event) {
      return event.storage == storage && now - event.time < kCallsInUse;
    };
    return std::any_of(std::begin(latest_), std::end(latest_), matches);
  }

  // While this has a value, it collects the storages that this thread exposes.
  using Storages = std::vector<const c10::StorageImpl*>;
  static inline thread_local std::optional<Storages> on_this_thread;

  static inline std::atomic<int64_t> now = 0;  // counts operators

 private:
  static constexpr int kRemembered = 32, kCallsInUse = 16;
  struct Event {
    std::atomic<const c10::StorageImpl*> storage;
    std::atomic<int64_t> time;
  };

  static void note(c10::StorageImpl* storage) {
    Event& event = latest_[count_++ % kRemembered];
    event.storage = storage;
    event.time = now.load();
    if (on_this_thread) on_this_thread->push_back(storage);
  }

  static inline Event latest_[kRemembered];
  static inline std::atomic<uint64_t> count_ = 0;
};

inline void free_host_block(void* block) {
  delete static_cast<at::Tensor*>(block);
}

// Return the pinned bytes that a far storage lies in, or nothing.
inline const at::Tensor* host_block_of(const c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage.data_ptr();
  if (data.get_deleter() != &free_host_block) return nullptr;
  return static_cast<const at::Tensor*>(data.get_context());
}

inline c10::DataPtr pointer_into(const at::Tensor& block, c10::Device device) {
  return {block.data_ptr(), new at::Tensor(block), &free_host_block, device};
}

// Return a storage of `device` whose bytes are those of the pinned `block`.
inline c10::Storage far_storage(const at::Tensor& block, c10::Device device) {
  c10::Allocator* allocator = empty_bytes(0, device).storage().allocator();
  return {c10::Storage::use_byte_size_t(), size_t(block.numel()), pointer_into(block, device),
          allocator, /*resizable=*/true};
}

// A copy from the host that runs beside the computation.
class Arrival {
 public:
  Arrival(const at::Tensor& block, c10::Device device, c10::Stream side)
      : target_(empty_bytes(block.numel(), device)),
        main_(current_stream(device)),
        done_(device.type()) {
    // Queued kernels may still use the new memory, or write the block.
    c10::Event ready(device.type());
    ready.record(main_);
    ready.block(side);
    c10::StreamGuard guard(side);
    target_.copy_(block, /*non_blocking=*/true);
    done_.record(side);
  }
  Arrival(const Arrival&) = delete;

  // Whether the memory is used or freed, its stream has to wait for the copy first.
  ~Arrival() { done_.block(main_); }

  at::Tensor& target() { return target_; }

 private:
  at::Tensor target_;
  c10::Stream main_;
  c10::Event done_;
};

}  // namespace retape
