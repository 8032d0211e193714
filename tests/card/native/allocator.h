// Device memory, by the rules of c10/cuda/CUDACachingAllocator.cpp under its default settings.
//
// A segment is what the driver hands out, and belongs to one stream and one pool. It is split into
// blocks, and can be given back only when all of them are free. That is what fragments.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <set>

#include "streams.h"

namespace card {

// Untouched pages cost nothing, which lets a dry run have 80 GiB.
inline char* map_pages(size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  TORCH_CHECK(pages != MAP_FAILED, "The simulated card could not map ", size, " bytes.");
  return static_cast<char*>(pages);
}

// Return the entry of `blocks` that contains `address`, or the end.
template <class Blocks>
auto find_containing(Blocks& blocks, const void* address) {
  char* wanted = static_cast<char*>(const_cast<void*>(address));
  auto found = blocks.upper_bound(wanted);
  if (found == blocks.begin()) return blocks.end();
  --found;
  return wanted < found->first + found->second.size ? found : blocks.end();
}

class CachingAllocator final : public c10::DeviceAllocator {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;
  static constexpr size_t kLargestSmall = kMiB;

  static CachingAllocator& instance() {
    static auto* allocator = new CachingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    char* address = nbytes ? allocate_block(nbytes) : nullptr;
    return {address, address, raw_deleter(), {device_type, current_device}};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* address) { instance().free(static_cast<char*>(address)); };
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {
    std::lock_guard lock(mutex);
    ++counters.flushes;
    for (int device = 0; device < kDevices; ++device) release_cached_blocks(device);
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    // CUDA too ignores memory that came from elsewhere.
    if (!data || data.get_deleter() != raw_deleter()) return;
    std::lock_guard lock(mutex);
    Block& block = blocks_.at(static_cast<char*>(data.get()));
    if (stream_number(stream) != block.segment.stream) block.users.insert(stream_number(stream));
  }

  Stats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex);
    const Stats& all = stats_.at(device);
    if (!settings.malloc_async_statistics) return all;
    // cudaMallocAsync's pool knows only its levels and their peaks.
    Stats few;
    for (auto stat : {&Stats::allocated_bytes, &Stats::active_bytes, &Stats::reserved_bytes}) {
      (few.*stat)[0].current = (all.*stat)[0].current;
      (few.*stat)[0].peak = (all.*stat)[0].peak;
    }
    return few;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex);
    Stats& stats = stats_.at(device);
    for (auto array : kStatArrays) {
      for (auto& stat : stats.*array) stat.reset_accumulated();
    }
    stats.num_alloc_retries = stats.num_ooms = stats.num_sync_all_streams = 0;
    stats.num_device_alloc = stats.num_device_free = 0;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex);
    for (auto array : kStatArrays) {
      for (auto& stat : stats_.at(device).*array) stat.reset_peak();
    }
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex);
    const int64_t used = reserved(device) + settings.taken_by_others[device];
    return {std::max<int64_t>(settings.capacity[device] - used, 0), settings.capacity[device]};
  }

  // Return the device on which all of `span` is allocated, if there is one.
  std::optional<c10::DeviceIndex> device_of(Span span) {
    std::lock_guard lock(mutex);
    auto found = find_containing(blocks_, span.begin);
    if (found == blocks_.end()) return std::nullopt;
    const auto& [address, block] = *found;
    if (block.state != State::kAllocated || span.end > address + block.size) return std::nullopt;
    return device_of_stream(block.segment.stream);
  }

 private:
  using StatArray = c10::CachingAllocator::StatArray Stats::*;
  static constexpr size_t kSmallestBlock = 512;
  static constexpr StatArray kStatArrays[] = {
      &Stats::allocation,     &Stats::segment,         &Stats::active,
      &Stats::inactive_split, &Stats::allocated_bytes, &Stats::reserved_bytes,
      &Stats::active_bytes,   &Stats::requested_bytes, &Stats::inactive_split_bytes};

  struct Segment {
    int64_t serial;
    size_t size;
    int stream;
    bool is_small;
  };

  enum class State { kFree, kAllocated, kAwaitingStreams };

  struct Block {
    Segment segment;
    size_t size;
    State state = State::kFree;
    size_t requested = 0;
    std::set<int> users;  // other streams, from recordStream
  };

  // The best fit comes first. CUDA breaks ties by address, and here by age, so that runs repeat.
  struct FreeBlock {
    int stream;
    bool is_small;
    size_t size;
    int64_t serial;
    char* address;

    auto operator<=>(const FreeBlock&) const = default;
  };

  static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

  static size_t segment_size(size_t size) {
    if (size <= kLargestSmall) return 2 * kMiB;
    return size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
  }

  char* allocate_block(size_t nbytes) {
    std::lock_guard lock(mutex);
    ++counters.allocations;
    free_finished_blocks();
    const size_t size = round_up(nbytes, kSmallestBlock);
    const bool must_fail = settings.until_failure >= 0 && settings.until_failure-- == 0;
    char* address = must_fail ? nullptr : take_cached(size);
    if (!address && !must_fail) address = take_new_segment(size);
    if (!address) {
      ++counters.flushes;
      ++stats_[current_device].num_alloc_retries;
      release_cached_blocks(current_device);
      if (!must_fail) address = take_new_segment(size);
    }
    if (!address) throw_out_of_memory(size);

    Block& block = blocks_.at(address);
    const size_t rest = block.size - size;
    if (block.segment.is_small ? rest >= kSmallestBlock : rest > kLargestSmall) {
      block.size = size;
      blocks_[address + size] = {block.segment, rest};
      cache(address + size);
    }
    block.state = State::kAllocated;
    block.requested = nbytes;
    count_allocated(block, +1);
    count_active(block, +1);
    return address;
  }

  char* take_cached(size_t size) {
    const FreeBlock wanted{current_stream(current_device), size <= kLargestSmall, size};
    auto found = cached_.lower_bound(wanted);
    if (found == cached_.end()) return nullptr;
    if (found->stream != wanted.stream || found->is_small != wanted.is_small) return nullptr;
    char* address = found->address;
    uncache(address);
    return address;
  }

  char* take_new_segment(size_t size) {
    const auto device = current_device;
    const Segment segment{++serial_, segment_size(size), current_stream(device),
                          size <= kLargestSmall};
    const auto [free, total] = getMemoryInfo(device);
    const bool is_allowed = reserved(device) + segment.size <= settings.fraction[device] * total;
    if (segment.size > free || !is_allowed) return nullptr;
    char* address = nullptr;
    if (segment.is_small && !spare_pages_.empty()) {
      address = spare_pages_.back();
      spare_pages_.pop_back();
    } else {
      address = map_pages(segment.size);
    }
    blocks_[address] = {segment, segment.size};
    count_segment(segment, +1);
    ++stats_[device].num_device_alloc;
    return address;
  }

  [[noreturn]] void throw_out_of_memory(size_t size) {
    Stats& stats = stats_[current_device];
    ++stats.num_ooms;
    const auto [free, total] = getMemoryInfo(current_device);
    const int64_t allocated = stats.allocated_bytes[0].current;
    C10_THROW_ERROR(
        OutOfMemoryError,
        c10::str("CUDA out of memory. Tried to allocate ", segment_size(size) / kMiB,
                 ".00 MiB. Simulated GPU ", int(current_device), " has ", free / kMiB, " of ",
                 total / kMiB, " MiB free, ", allocated / kMiB, " MiB allocated, and ",
                 (reserved(current_device) - allocated) / kMiB, " MiB reserved but unallocated."));
  }

  // The block's own stream may have it again at once, whatever is still queued there.
  void free(char* address) {
    if (!address) return;
    std::lock_guard lock(mutex);
    Block& block = blocks_.at(address);
    count_allocated(block, -1);
    if (block.users.empty()) return return_to_pool(address);
    Clock last_use{};
    for (int stream : std::exchange(block.users, {})) merge(last_use, streams.clock(stream));
    block.state = State::kAwaitingStreams;
    awaiting_.emplace_back(address, last_use);
  }

  void free_finished_blocks() {
    std::erase_if(awaiting_, [&](const auto& entry) {
      if (!streams.is_finished(entry.second)) return false;
      return_to_pool(entry.first);
      return true;
    });
  }

  void return_to_pool(char* address) {
    auto freed = blocks_.find(address);
    count_active(freed->second, -1);
    freed->second.state = State::kFree;
    auto can_merge = [&](auto neighbour) {
      return neighbour != blocks_.end() && neighbour->second.state == State::kFree &&
             neighbour->second.segment.serial == freed->second.segment.serial;
    };
    auto next = std::next(freed);
    if (can_merge(next)) {
      uncache(next->first);
      freed->second.size += next->second.size;
      blocks_.erase(next);
    }
    auto previous = freed == blocks_.begin() ? blocks_.end() : std::prev(freed);
    if (can_merge(previous)) {
      uncache(previous->first);
      previous->second.size += freed->second.size;
      blocks_.erase(freed);
      freed = previous;
    }
    cache(freed->first);
  }

  void release_cached_blocks(c10::DeviceIndex device) {
    ++stats_[device].num_sync_all_streams;
    Clock last_use{};
    for (const auto& [address, clock] : awaiting_) {
      if (device_of_stream(blocks_.at(address).segment.stream) == device) merge(last_use, clock);
    }
    if (!streams.is_finished(last_use)) streams.host_waits(last_use, "flush");
    free_finished_blocks();

    std::vector<char*> whole;
    for (const FreeBlock& block : cached_) {
      const bool is_whole = block.size == blocks_.at(block.address).segment.size;
      if (is_whole && device_of_stream(block.stream) == device) whole.push_back(block.address);
    }
    if (!whole.empty()) streams.host_waits_for_device(device, "flush");  // as cudaFree does
    for (char* address : whole) {
      uncache(address);
      const Segment segment = blocks_.extract(address).mapped().segment;
      if (segment.is_small) {
        spare_pages_.push_back(address);
      } else {
        munmap(address, segment.size);
      }
      count_segment(segment, -1);
      ++stats_[device].num_device_free;
    }
  }

  void cache(char* address) { cached_.insert(count_cached(address, +1)); }
  void uncache(char* address) { cached_.erase(count_cached(address, -1)); }

  FreeBlock count_cached(char* address, int sign) {
    const Block& block = blocks_.at(address);
    const Segment& segment = block.segment;
    if (block.size < segment.size) {
      count(segment, &Stats::inactive_split, sign, 1);
      count(segment, &Stats::inactive_split_bytes, sign, block.size);
    }
    return {segment.stream, segment.is_small, block.size, segment.serial, address};
  }

  void count_allocated(const Block& block, int sign) {
    count(block.segment, &Stats::allocation, sign, 1);
    count(block.segment, &Stats::allocated_bytes, sign, block.size);
  }

  void count_active(const Block& block, int sign) {
    count(block.segment, &Stats::active, sign, 1);
    count(block.segment, &Stats::active_bytes, sign, block.size);
    count(block.segment, &Stats::requested_bytes, sign, block.requested);
  }

  void count_segment(const Segment& segment, int sign) {
    count(segment, &Stats::segment, sign, 1);
    count(segment, &Stats::reserved_bytes, sign, segment.size);
  }

  // An array has the sum, then the small pool, then the large one.
  void count(const Segment& segment, StatArray array, int sign, size_t amount) {
    auto& stats = stats_[device_of_stream(segment.stream)].*array;
    for (auto* stat : {&stats[0], &stats[segment.is_small ? 1 : 2]}) {
      sign > 0 ? stat->increase(amount) : stat->decrease(amount);
    }
  }

  int64_t reserved(c10::DeviceIndex device) const {
    return stats_.at(device).reserved_bytes[0].current;
  }

  std::map<char*, Block> blocks_;
  std::set<FreeBlock> cached_;
  std::vector<std::pair<char*, Clock>> awaiting_;
  // Small segments that were released. Faulting fresh pages in would take most of a test's time.
  std::vector<char*> spare_pages_;
  std::array<Stats, kDevices> stats_;
  int64_t serial_ = 0;
};

inline CachingAllocator& allocator = CachingAllocator::instance();

}  // namespace card
