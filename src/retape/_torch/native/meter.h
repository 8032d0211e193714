// Counting tensor memory: the CPU's by wrapping its allocator, an accelerator's by asking.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <pthread.h>

#include <mutex>
#include <unordered_map>
#include <vector>

namespace retape {

struct Counter {
  virtual ~Counter() = default;
  // Return the bytes now, and the most since the last call.
  virtual std::pair<int64_t, int64_t> read() = 0;
};

// Counts the live CPU allocations that were made after it was.
class HostCounter final : public Counter {
 public:
  HostCounter() {
    std::lock_guard lock(state().mutex);
    if (!state().inner) {
      state().inner = c10::GetCPUAllocator();
      // A forked child, such as a data loader's, must not inherit the mutex from another thread.
      auto unlock = [] { state().mutex.unlock(); };
      pthread_atfork([] { state().mutex.lock(); }, unlock, unlock);
      c10::SetCPUAllocator(&state(), /*priority=*/255);
    }
    since_ = state().serial;
    state().meters.push_back(this);
  }
  HostCounter(const HostCounter&) = delete;
  ~HostCounter() override {
    std::lock_guard lock(state().mutex);
    auto& meters = state().meters;
    meters.erase(std::find(meters.begin(), meters.end(), this));
  }

  std::pair<int64_t, int64_t> read() override {
    std::lock_guard lock(state().mutex);
    return {level_, std::exchange(high_, level_)};
  }

  bool counts(uintptr_t address) const {
    std::lock_guard lock(state().mutex);
    auto found = state().blocks.find(reinterpret_cast<void*>(address));
    return found != state().blocks.end() && found->second.serial >= since_;
  }

 private:
  struct Block {
    int64_t nbytes, serial;
  };

  // Stays installed, since tensors point to it. With no meter alive it hands every call on.
  struct Counting final : c10::Allocator {
    c10::Allocator* inner = nullptr;
    std::mutex mutex;
    std::unordered_map<void*, Block> blocks;
    std::vector<HostCounter*> meters;
    int64_t serial = 0;

    c10::DataPtr allocate(size_t nbytes) override {
      c10::DataPtr data = inner->allocate(nbytes);
      if (!data || data.get_deleter() != inner->raw_deleter()) return data;
      std::lock_guard lock(mutex);
      if (meters.empty()) return data;
      blocks[data.get()] = {int64_t(nbytes), serial++};
      for (HostCounter* meter : meters)
        meter->high_ = std::max(meter->high_, meter->level_ += nbytes);
      (void)data.compare_exchange_deleter(data.get_deleter(), &release);
      return data;
    }

    static void release(void* memory) {
      Counting& self = state();
      {
        std::lock_guard lock(self.mutex);
        if (auto block = self.blocks.extract(memory)) {
          for (HostCounter* meter : self.meters) {
            if (block.mapped().serial >= meter->since_) meter->level_ -= block.mapped().nbytes;
          }
        }
      }
      self.inner->raw_deleter()(memory);
    }

    c10::DeleterFnPtr raw_deleter() const override { return &release; }
    void copy_data(void* to, const void* from, size_t count) const override {
      default_copy_data(to, from, count);
    }
  };

  static Counting& state() {
    static Counting& counting = *new Counting;
    return counting;
  }

  int64_t since_ = 0, level_ = 0, high_ = 0;
};

// The twin of DeviceCounter in saved/runtime/peak/meters.py, which builds a dict for each reading.
class DeviceCounter final : public Counter {
 public:
  explicit DeviceCounter(c10::Device device) : device_(device) {}

  std::pair<int64_t, int64_t> read() override {
    const auto stats = c10::getDeviceAllocator(device_.type())->getDeviceStats(device_.index());
    const auto& all = stats.allocated_bytes[0];
    const int64_t high =
        all.peak > peak_ ? all.peak : std::min(all.peak, level_ + all.allocated - allocated_);
    level_ = all.current, peak_ = all.peak, allocated_ = all.allocated;
    return {level_, std::max(high, level_)};
  }

 private:
  c10::Device device_;
  int64_t level_ = 0, peak_ = 0, allocated_ = 0;
};

}  // namespace retape
