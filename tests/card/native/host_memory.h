// Host memory: pinned, which the device can address too, and ordinary, which a test can fail.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <bit>

#include "allocator.h"

namespace card {

// As in ATen/core/CachingHostAllocator.h, sizes are rounded up to a power of two, and a freed block
// is kept. It is used again once the copies that it took part in have finished.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    char* address = nbytes ? allocate_block(std::bit_ceil(nbytes)) : nullptr;
    return {address, address, raw_deleter(), c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* address) { instance().free(static_cast<char*>(address)); };
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }

  bool record_event(void* address, void* context, c10::Stream stream) override {
    std::lock_guard lock(mutex);
    auto found = blocks_.find(static_cast<char*>(context));
    if (found == blocks_.end()) found = blocks_.find(static_cast<char*>(address));
    if (found == blocks_.end()) return false;
    found->second.users.insert(stream_number(stream));
    return true;
  }

  void empty_cache() override {
    std::lock_guard lock(mutex);
    std::vector<char*> idle;
    for (const auto& [address, block] : blocks_) {
      if (is_idle(block)) idle.push_back(address);
    }
    if (!idle.empty()) wait_for_all_devices();
    for (char* address : idle) {
      const size_t size = blocks_.extract(address).mapped().size;
      munmap(address, size);
      stats_.allocations.decrease(1);
      stats_.allocated_bytes.decrease(size);
      ++stats_.num_host_free;
    }
  }

  at::HostStats get_stats() override {
    std::lock_guard lock(mutex);
    return stats_;
  }

  void reset_accumulated_stats() override {
    std::lock_guard lock(mutex);
    for (auto* stat : all_stats()) stat->reset_accumulated();
  }

  void reset_peak_stats() override {
    std::lock_guard lock(mutex);
    for (auto* stat : all_stats()) stat->reset_peak();
  }

  // cudaHostRegister and cudaHostUnregister, which pin the caller's own memory.
  bool pin(char* address, size_t size) {
    std::lock_guard lock(mutex);
    if (!size || contains({address, address + 1})) return false;
    blocks_[address] = {size, State::kRegistered};
    return true;
  }

  bool unpin(char* address) {
    std::lock_guard lock(mutex);
    auto found = blocks_.find(address);
    if (found == blocks_.end() || found->second.state != State::kRegistered) return false;
    wait_for_all_devices();
    blocks_.erase(found);
    return true;
  }

  bool contains(Span span) {
    std::lock_guard lock(mutex);
    auto found = find_containing(blocks_, span.begin);
    if (found == blocks_.end()) return false;
    return found->second.state != State::kFree && span.end <= found->first + found->second.size;
  }

  // All that the machine cannot page out, whether in use or cached.
  int64_t total_bytes() {
    std::lock_guard lock(mutex);
    int64_t total = 0;
    for (const auto& [address, block] : blocks_) total += block.size;
    return total;
  }

 private:
  enum class State { kFree, kAllocated, kRegistered };

  struct Block {
    size_t size;
    State state = State::kFree;
    std::set<int> users;
    Clock last_use{};
  };

  static bool is_idle(const Block& block) {
    return block.state == State::kFree && streams.is_finished(block.last_use);
  }

  static void wait_for_all_devices() {
    for (int device = 0; device < kDevices; ++device) {
      streams.host_waits_for_device(device, "unpin");
    }
  }

  char* allocate_block(size_t size) {
    std::lock_guard lock(mutex);
    auto found = std::find_if(blocks_.begin(), blocks_.end(), [&](const auto& entry) {
      return entry.second.size == size && is_idle(entry.second);
    });
    if (found == blocks_.end()) {
      found = blocks_.emplace(map_pages(size), Block{size}).first;
      stats_.allocations.increase(1);
      stats_.allocated_bytes.increase(size);
      ++stats_.num_host_alloc;
    }
    found->second.state = State::kAllocated;
    stats_.active_requests.increase(1);
    stats_.active_bytes.increase(size);
    return found->first;
  }

  void free(char* address) {
    if (!address) return;
    std::lock_guard lock(mutex);
    Block& block = blocks_.at(address);
    for (int stream : std::exchange(block.users, {})) merge(block.last_use, streams.clock(stream));
    block.state = State::kFree;
    stats_.active_requests.decrease(1);
    stats_.active_bytes.decrease(block.size);
  }

  std::array<c10::CachingAllocator::Stat*, 4> all_stats() {
    return {&stats_.active_requests, &stats_.active_bytes, &stats_.allocations,
            &stats_.allocated_bytes};
  }

  std::map<char*, Block> blocks_;
  at::HostStats stats_;
};

inline PinnedAllocator& pinned = PinnedAllocator::instance();

// What the CPU allocates while it stands in for the device is not the program's doing.
inline thread_local bool is_in_kernel = false;

// Wraps the CPU's allocator. It takes no lock, so that a forked child can use it.
struct FallibleCpuAllocator final : c10::Allocator {
  c10::Allocator* inner = c10::GetCPUAllocator();
  std::atomic<int64_t> allocations = 0;

  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes && !is_in_kernel) {
      ++allocations;
      std::atomic_ref until_failure(settings.until_host_failure);
      // The type and the words are those of c10/core/impl/alloc_cpu.cpp.
      TORCH_CHECK(until_failure < 0 || until_failure-- != 0,
                  "DefaultCPUAllocator: can't allocate memory: you tried to allocate ", nbytes,
                  " bytes. Error code 12 (Cannot allocate memory)");
    }
    return inner->allocate(nbytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return inner->raw_deleter(); }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
};

inline FallibleCpuAllocator& cpu_allocator = *new FallibleCpuAllocator;

}  // namespace card
