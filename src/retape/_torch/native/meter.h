// Counting tensor memory: the CPU's by wrapping its allocator, an accelerator's by asking.
//
// The wrapper runs on any thread, without the GIL. One mutex guards its table and all changes to
// its counters, which can be read without it.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <mutex>

#include "tensors.h"

namespace retape {

// A dry run sizes a step on the CPU without its data. Python skips the kernels of large tensors,
// and the engine does not touch their bytes either, so they take addresses and no memory.
inline std::atomic<bool> is_dry_run = false;
constexpr size_t kSmallestUnbacked = 1 << 14;

struct Reading {
  int64_t level;  // the bytes now
  int64_t high;   // the most since the last reading
};

// The CPU's allocator has no statistics, and cannot be asked to free anything, so it is wrapped.
// The wrapper stays installed, since tensors point to it.
class HostAllocator final : public c10::Allocator {
 public:
  // Counts the live allocations that were made after it was.
  class Counter {
   public:
    Counter() {
      std::lock_guard lock(get().mutex_);
      since_ = get().serial_;
      get().counters_.push_back(this);
    }
    Counter(const Counter&) = delete;
    ~Counter() {
      std::lock_guard lock(get().mutex_);
      std::erase(get().counters_, this);
    }

    int64_t level() const { return level_.load(std::memory_order_relaxed); }

    Reading read() {
      const int64_t now = level();
      return {now, std::max(now, high_.exchange(now, std::memory_order_relaxed))};
    }

    bool counts(const void* address) const {
      std::lock_guard lock(get().mutex_);
      auto found = get().blocks_.find(address);
      return found != get().blocks_.end() && found->second.serial >= since_;
    }

   private:
    friend class HostAllocator;

    void add(int64_t nbytes) {
      const int64_t now = level() + nbytes;
      level_.store(now, std::memory_order_relaxed);
      if (now > high_.load(std::memory_order_relaxed)) high_.store(now, std::memory_order_relaxed);
    }

    std::atomic<int64_t> level_ = 0, high_ = 0;
    int64_t since_ = 0;
  };

  static HostAllocator& get() {
    static HostAllocator& installed = *new HostAllocator;
    return installed;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    before_allocation(nbytes);
    if (is_dry_run && nbytes >= kSmallestUnbacked) return unbacked(nbytes);
    for (int attempt = 0;; ++attempt) {
      try {
        return counted(inner_->allocate(nbytes), nbytes);
      } catch (const c10::Error&) {
        if (!after_failure(nbytes, attempt)) throw;
      }
    }
  }

  bool owns(const c10::DataPtr& data) const {
    return data.get_deleter() == &release || data.get_deleter() == inner_->raw_deleter();
  }

  // Count `change` more bytes for a block, whose pages have left the process or come back.
  void adjust(const void* address, int64_t change) {
    std::lock_guard lock(mutex_);
    const auto block = blocks_.find(address);
    if (block == blocks_.end()) return;
    block->second.nbytes += change;
    count(block->second, change);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  struct Block {
    int64_t nbytes, serial;
    size_t mapped = 0;  // its length, if it came from `unbacked`
  };

  // The tape whose step this thread is in makes room. limits.h has both.
  static void before_allocation(int64_t nbytes);
  static bool after_failure(int64_t nbytes, int attempt);

  HostAllocator() : inner_(c10::GetCPUAllocator()) {
    // A forked child, such as a data loader's, must not inherit the mutex from another thread.
    auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
    c10::SetCPUAllocator(this, /*priority=*/255);
  }

  c10::DataPtr counted(c10::DataPtr data, int64_t nbytes) {
    if (!data || data.get_deleter() != inner_->raw_deleter()) return data;
    std::lock_guard lock(mutex_);
    if (counters_.empty()) return data;
    add_block(data.get(), {nbytes, serial_++});
    (void)data.compare_exchange_deleter(data.get_deleter(), &release);
    return data;
  }

  // Return zeros that take memory only where they are written, so they may exceed the machine's.
  c10::DataPtr unbacked(size_t nbytes) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* memory = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    TORCH_CHECK(memory != MAP_FAILED, "a dry run cannot reserve addresses: ", std::strerror(errno));
    std::lock_guard lock(mutex_);
    add_block(memory, {int64_t(nbytes), serial_++, nbytes});
    return {memory, memory, &release, at::kCPU};
  }

  void add_block(const void* address, Block block) {
    blocks_[address] = block;
    count(block, block.nbytes);
  }

  void count(const Block& block, int64_t change) {
    for (Counter* counter : counters_) {
      if (block.serial >= counter->since_) counter->add(change);
    }
  }

  static void release(void* memory) {
    HostAllocator& self = get();
    size_t mapped = 0;
    {
      std::lock_guard lock(self.mutex_);
      if (auto block = self.blocks_.find(memory); block != self.blocks_.end()) {
        self.count(block->second, -block->second.nbytes);
        mapped = block->second.mapped;
        self.blocks_.erase(block);
      }
    }
    if (mapped) {
      munmap(memory, mapped);
    } else {
      self.inner_->raw_deleter()(memory);
    }
  }

  c10::Allocator* const inner_;
  std::mutex mutex_;
  ska::flat_hash_map<const void*, Block> blocks_;
  std::vector<Counter*> counters_;
  int64_t serial_ = 0;
};

// Reads an accelerator's statistics, without resetting those that others read.
class DeviceCounter {
 public:
  explicit DeviceCounter(c10::Device device) : device_(device) {}

  int64_t peak() const { return peak_; }
  // cudaMallocAsync's statistics have only levels and peaks.
  bool sums_allocations() const { return allocated_ > 0; }

  // Unless it set a record, the most since the last reading is not known. If only one operator has
  // run since, the sum of its allocations is a close bound. Over many it would be far too high.
  Reading read(bool after_one_operator) {
    const auto stats = c10::getDeviceAllocator(device_.type())->getDeviceStats(device_.index());
    const auto& all = stats.allocated_bytes[0];
    int64_t high = all.current;
    if (all.peak > peak_) {
      high = all.peak;
    } else if (after_one_operator) {
      high = std::min(all.peak, level_ + all.allocated - allocated_);
    }
    level_ = all.current;
    peak_ = all.peak;
    allocated_ = all.allocated;
    return {level_, std::max(high, level_)};
  }

 private:
  c10::Device device_;
  int64_t level_ = 0, peak_ = 0, allocated_ = 0;
};

}  // namespace retape
