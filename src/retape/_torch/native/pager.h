// Moving the large storages of one device to far memory and back, whoever holds them.
//
// A far storage is always valid, only slower, so it may outlive any tape. All tapes share the pager
// of a device, under the GIL.
#pragma once

#include <c10/core/impl/COW.h>

#include "forecast.h"
#include "host_copy.h"
#include "listener.h"
#include "swap_file.h"

namespace retape {

constexpr size_t kSmallestMoved = 1 << 14;

inline bool is_large(const c10::StorageImpl* storage) {
  return storage && storage->nbytes() >= kSmallestMoved;
}

// Return how many of its bytes are in far memory, and not on its device.
inline int64_t far_bytes(const c10::StorageImpl& storage) {
  if (const Mapping* mapping = Mapping::of(storage)) return mapping->absent_bytes();
  return host_block_of(storage) ? storage.nbytes() : 0;
}

class Pager {
 public:
  // One large storage. The weak reference keeps its address from being used by another.
  struct Page {
    WeakStorage storage;
    Forecast::Track track;
    int pins = 0;              // running calls that use it
    bool fixed = false;        // another stream or thread may use it at any time
    bool is_exported = false;  // another library has its address, so it stays where it is
    // On an accelerator, while it is near and unchanged, the far bytes that it came from.
    at::Tensor clean_copy;
    std::unique_ptr<Arrival> arrival;
    bool prefetched = false;
    bool is_written = true;  // since it last moved out; only a dry run asks
  };

  // Bytes since the process began.
  struct Traffic {
    int64_t out = 0, back = 0, prefetched = 0;
  } traffic;

  static Pager& of(c10::Device device) {
    static auto& all = *new std::unordered_map<c10::Device, Pager>;
    return all.try_emplace(device, device).first->second;
  }

  explicit Pager(c10::Device device) : device_(device) {}

  bool is_empty() const { return pages_.empty(); }
  bool has_moved() const { return has_moved_; }
  Forecast& forecast() { return forecast_; }

  Ptr<Page> track(c10::StorageImpl* storage, Forecast::Kind kind = Forecast::kMade) {
    if (auto found = pages_.find(storage); found != pages_.end()) return found->second;
    if (pages_.size() > sweep_at_) forget_freed();
    WeakStorage weak = owner_of(storage).getWeakStorageImpl();
    auto page = std::make_shared<Page>(Page{std::move(weak), forecast_.start_track(kind)});
    by_name_[page->track.name] = page;
    has_moved_ |= far_bytes(*storage) > 0;
    pages_[storage] = page;
    return page;
  }

  void begin_step() {
    forget_freed();
    std::vector<Forecast::Track*> survivors;
    for (const auto& [storage, page] : pages_) survivors.push_back(&page->track);
    forecast_.begin_step(survivors);
    by_name_.clear();
    has_moved_ = false;
    for (const auto& [storage, page] : pages_) {
      by_name_[page->track.name] = page;
      has_moved_ |= far_bytes(*storage) || page->clean_copy.defined();
    }
  }

  // Give up what only saves time: clean copies, and copies on their way.
  void drop_copies() {
    for (const auto& page : all_pages()) {
      page->arrival = nullptr;
      page->clean_copy.reset();
    }
    forget_freed();
  }

  bool cancel_arrivals() {
    bool any = false;
    for (const auto& page : all_pages()) any |= bool(std::exchange(page->arrival, nullptr));
    return any;
  }

  // On the CPU, release again what code that the tape does not watch has touched.
  void release_touched() {
    if (!has_moved_ || !device_.is_cpu()) return;
    for (const auto& page : all_pages()) {
      const auto storage = page->storage.lock();
      const Mapping* mapping = storage ? Mapping::of(*storage) : nullptr;
      if (mapping) mapping->release_pages();
    }
  }

  // Return the bytes that bringing `page` back would add to the device.
  int64_t cost_of_return(Page& page) {
    const auto storage = page.storage.lock();
    if (!storage) return 0;
    discard_if_exposed(page, *storage);
    return page.arrival || page.is_exported ? 0 : far_bytes(*storage);
  }

  // Return whether it was far.
  bool bring_back(Page& page, bool for_writing) {
    const auto storage = page.storage.lock();
    const int64_t nbytes = storage ? far_bytes(*storage) : 0;
    if (!nbytes || page.is_exported) return false;
    if (Mapping* mapping = Mapping::of(*storage)) {
      mapping->bring_back(for_writing);
      traffic.back += nbytes;
    } else {
      const at::Tensor block = *host_block_of(*storage);
      at::Tensor target = page.arrival ? page.arrival->target() : empty_bytes(nbytes, device_);
      if (!std::exchange(page.arrival, nullptr)) {
        target.copy_(block, /*non_blocking=*/true);
        traffic.back += nbytes;
      }
      Exposure::set_watched(*storage, false);
      storage->set_data_ptr_noswap(storage_of(target)->set_data_ptr({nullptr, device_}));
      Exposure::set_watched(*storage, true);
      page.clean_copy = block;
    }
    if (std::exchange(page.prefetched, false)) traffic.prefetched += nbytes;
    return true;
  }

  // Move out about `nbytes` of what is needed latest, and no sooner than in `least_distance` calls.
  // Only what `counts` toward the limit is worth it. Return whether anything moved.
  template <class Counts>
  bool evict(Listener& listener, int64_t nbytes, int64_t least_distance, Counts counts) {
    std::vector<std::tuple<int64_t, uint64_t, Ptr<Page>>> candidates;
    for (const auto& [storage, page] : pages_) {
      if (page->pins || page->fixed || page->storage.expired()) continue;
      if (!is_large(storage) || far_bytes(*storage)) continue;
      const int64_t distance = forecast_.distance(page->track);
      if (distance >= least_distance) candidates.emplace_back(distance, page->track.serial, page);
    }
    std::make_heap(candidates.begin(), candidates.end());
    int64_t freed = 0;
    for (; freed < nbytes && !candidates.empty(); candidates.pop_back()) {
      std::pop_heap(candidates.begin(), candidates.end());
      Page& page = *std::get<2>(candidates.back());
      const auto storage = page.storage.lock();
      if (!storage || !counts(*storage) || !can_move(page, *storage)) continue;
      if (!move_out(listener, page, *storage)) break;
      freed += far_bytes(*storage);
      has_moved_ = true;
    }
    return freed;
  }

  // Start to bring back what the next calls used in the last step, up to `window` bytes of it.
  // `make_room(nbytes, distance)` says whether that fits without moving what is needed sooner.
  template <class MakeRoom>
  void prefetch(int64_t window, MakeRoom make_room) {
    constexpr size_t kFarthest = 512;
    if (!has_moved_ || !(device_.is_cpu() || Exposure::kCanWatch<>)) return;
    const auto upcoming = forecast_.upcoming();
    const std::vector events(upcoming.begin(),
                             upcoming.begin() + std::min(upcoming.size(), kFarthest));
    c10::SmallVector<Page*, 16> coming;
    for (const auto& [time, name] : events) {
      if (window <= 0 && time > forecast_.position() + 1) return;
      const auto found = by_name_.find(name);
      const auto page = found == by_name_.end() ? nullptr : found->second.lock();
      const auto storage = page ? page->storage.lock() : nullptr;
      const int64_t nbytes = storage ? far_bytes(*storage) : 0;
      if (!nbytes || contains(coming, page.get())) continue;
      coming.push_back(page.get());
      window -= nbytes;
      if (const Mapping* mapping = Mapping::of(*storage)) {
        if (!std::exchange(page->prefetched, true)) mapping->prefetch();
      } else if (!page->fixed && cost_of_return(*page)) {
        const int64_t distance = time - forecast_.position() + 1;
        if (!make_room(nbytes, distance) || !start_arrival(*page, *storage)) return;
      }
    }
  }

  // A copy is stale once its storage may have been written unseen.
  void discard_if_exposed(Page& page, const c10::StorageImpl& storage) {
    if (!device_.is_cpu() && !Exposure::is_unexposed(storage)) discard_copies(page);
  }

  void watch_exposure(c10::StorageImpl& storage) {
    if (c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) return;  // which has a hook of its own
    const auto found = pages_.find(&storage);
    if (found != pages_.end()) discard_if_exposed(*found->second, storage);
    Exposure::set_watched(storage, true);
  }

  void stop_watching_exposure(c10::StorageImpl& storage) {
    const auto found = pages_.find(&storage);
    const bool has_copy = found != pages_.end() && found->second->clean_copy.defined();
    if (has_copy || c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) return;
    Exposure::set_watched(storage, false);
  }

  // Another library has the address of `storage`, so it must never move.
  void fix_address(c10::StorageImpl* storage) {
    if (!is_large(storage)) return;
    const auto page = track(storage);
    page->fixed = true;
    page->is_exported = true;
    discard_copies(*page);
  }

  static void discard_copies(Page& page) {
    page.arrival = nullptr;
    page.prefetched = false;
    page.clean_copy.reset();
  }

  bool can_move(Page& page, const c10::StorageImpl& storage) {
    if (device_.is_cpu()) {
      page.fixed |= !Mapping::can_map(storage);
      return !page.fixed;
    }
    // Memory from elsewhere, or whose address was exported, is not resizable.
    const c10::Allocator* allocator = storage.allocator();
    return storage.resizable() && allocator && !page.fixed &&
           allocator->raw_deleter() == storage.data_ptr().get_deleter();
  }

 private:
  std::vector<Ptr<Page>> all_pages() const {
    std::vector<Ptr<Page>> pages;
    for (const auto& [storage, page] : pages_) pages.push_back(page);
    return pages;
  }

  void forget_freed() {
    // Freeing a copy runs Python, so it waits until the table is whole again.
    std::vector<Ptr<Page>> freed;
    for (auto entry = pages_.begin(); entry != pages_.end();) {
      if (!entry->second->storage.expired()) {
        ++entry;
        continue;
      }
      freed.push_back(std::move(entry->second));
      by_name_.erase(freed.back()->track.name);
      entry = pages_.erase(entry);
    }
    sweep_at_ = pages_.size() + 64;
  }

  bool move_out(Listener& listener, Page& page, c10::StorageImpl& storage) {
    if (!device_.is_cpu()) return to_host(listener, page, storage);
    if (!is_dry_run) return to_file(listener, storage);
    // Count the traffic as an accelerator's, which does not write an unchanged storage again.
    Mapping::move_out(storage, nullptr);
    if (std::exchange(page.is_written, false)) traffic.out += far_bytes(storage);
    return true;
  }

  bool to_file(Listener& listener, c10::StorageImpl& storage) {
    const Mapping* mapping = Mapping::of(storage);
    const bool writes = !mapping || !mapping->is_in_file();
    const Ptr<SwapFile> file = writes ? listener.call<Ptr<SwapFile>>("swap_file") : nullptr;
    if (writes && !file) return false;
    if (const int reason = Mapping::move_out(storage, file)) {
      listener.call("cannot_move", std::strerror(reason));
      return false;
    }
    traffic.out += far_bytes(storage);
    return true;
  }

  // The copy is ordered on the main stream, so the device's memory can be freed at once.
  bool to_host(Listener& listener, Page& page, c10::StorageImpl& storage) {
    if (Exposure::is_recent(&storage)) return true;
    discard_if_exposed(page, storage);
    at::Tensor block = std::exchange(page.clean_copy, {});
    if (!block.defined()) {
      const py::object made = listener.call("host_block", device_, storage.nbytes());
      if (made.is_none()) return false;
      block = unwrap(made);
      if (page.pins || far_bytes(storage)) return true;  // another thread came in between
      Exposure::set_watched(storage, false);
      block.copy_(Layout::bytes(storage.nbytes())->on(owner_of(&storage)), /*non_blocking=*/true);
      traffic.out += storage.nbytes();
    }
    Exposure::set_watched(storage, false);
    storage.set_data_ptr_noswap(pointer_into(block, device_));
    return true;
  }

  bool start_arrival(Page& page, c10::StorageImpl& storage) {
    if (!copy_stream_)
      copy_stream_ = c10::impl::VirtualGuardImpl(device_.type()).getNewStream(device_);
    const at::Tensor* block = host_block_of(storage);
    if (!block) return true;
    try {
      page.arrival = std::make_unique<Arrival>(*block, device_, *copy_stream_);
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
    page.clean_copy = *block;  // which must outlive the copy, even if the storage does not
    page.prefetched = true;
    Exposure::set_watched(storage, true);
    traffic.back += storage.nbytes();
    return true;
  }

  const c10::Device device_;
  Forecast forecast_;
  ska::flat_hash_map<const c10::StorageImpl*, Ptr<Page>> pages_;
  std::unordered_map<uint64_t, Weak<Page>> by_name_;
  std::optional<c10::Stream> copy_stream_;
  size_t sweep_at_ = 64;
  bool has_moved_ = false;
};

}  // namespace retape
