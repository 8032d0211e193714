// Counting tensor memory: the CPU's by wrapping its allocator, an accelerator's by asking.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <pthread.h>

#include <mutex>
#include <unordered_map>
#include <vector>

namespace retape {

// Counts the live CPU allocations that were made after it was.
class Meter {
 public:
  Meter() {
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
  Meter(const Meter&) = delete;
  ~Meter() {
    std::lock_guard lock(state().mutex);
    auto& meters = state().meters;
    meters.erase(std::find(meters.begin(), meters.end(), this));
  }

  // Return the bytes now, and the most since the last call.
  std::pair<int64_t, int64_t> read() {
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
    std::vector<Meter*> meters;
    int64_t serial = 0;

    c10::DataPtr allocate(size_t nbytes) override {
      c10::DataPtr data = inner->allocate(nbytes);
      if (!data || data.get_deleter() != inner->raw_deleter()) return data;
      std::lock_guard lock(mutex);
      if (meters.empty()) return data;
      blocks[data.get()] = {int64_t(nbytes), serial++};
      for (Meter* meter : meters) meter->high_ = std::max(meter->high_, meter->level_ += nbytes);
      (void)data.compare_exchange_deleter(data.get_deleter(), &release);
      return data;
    }

    static void release(void* memory) {
      Counting& self = state();
      {
        std::lock_guard lock(self.mutex);
        if (auto block = self.blocks.extract(memory)) {
          for (Meter* meter : self.meters) {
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

// Return an accelerator's bytes now, at most, and allocated in all. Python builds a dict for this.
inline std::tuple<int64_t, int64_t, int64_t> device_memory(c10::Device device) {
  const auto stats = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
  const auto& all = stats.allocated_bytes[0];
  return {all.current, all.peak, all.allocated};
}

}  // namespace retape
