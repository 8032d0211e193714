// Far memory for the CPU: a file that is mapped over a storage's own pages.
//
// The address does not change, so NumPy, DLPack and raw kernels go on reading and writing the right
// bytes. Releasing the pages takes them out of the process; touching them brings them back.
#pragma once

#include <c10/core/Allocator.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <fstream>
#include <map>

#include "meter.h"
#include "write_barrier.h"

namespace retape {

// A file without a name, so that it cannot outlive the process. It is sparse: a slot of a power of
// two takes only the space that was written.
class SwapFile {
 public:
  static inline std::atomic<int64_t> forks = 0;
  const int descriptor;

  explicit SwapFile(int borrowed) : descriptor(fcntl(borrowed, F_DUPFD_CLOEXEC, 0)) {}
  SwapFile(const SwapFile&) = delete;
  ~SwapFile() { close(descriptor); }

  // A retired file takes no new slots. Two processes would each hand out the same ones.
  bool is_retired() const { return forks_at_birth_ != forks; }
  void retire() { forks_at_birth_ = -1; }

  // Return the offset of a copy of those bytes, or nothing, with the reason in errno. Writing them
  // now reserves their space; on a full disk, a write through a mapping would be a SIGBUS.
  std::optional<off_t> store(const char* data, size_t length) {
    auto& spare = spare_[std::bit_ceil(length)];
    if (spare.empty()) spare.push_back(std::exchange(end_, end_ + std::bit_ceil(length)));
    const off_t offset = spare.back();
    spare.pop_back();
    for (size_t done = 0; done < length;) {
      const ssize_t count = pwrite(descriptor, data + done, length - done, offset + done);
      if (count >= 0) {
        done += count;
      } else if (errno != EINTR) {
        const int reason = errno;
        erase(offset, length);
        errno = reason;
        return std::nullopt;
      }
    }
    return offset;
  }

  void erase(off_t offset, size_t length) {
#ifdef __linux__
    fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length);
#endif
    spare_[std::bit_ceil(length)].push_back(offset);
  }

 private:
  std::map<size_t, std::vector<off_t>> spare_;
  off_t end_ = 0;
  int64_t forks_at_birth_ = forks;
};

// The context of a storage whose whole pages lie in a swap file.
class Mapping {
 public:
  static Mapping* of(const c10::StorageImpl& storage) {
    const c10::DataPtr& data = storage.data_ptr();
    return data.get_deleter() == &destroy ? static_cast<Mapping*>(data.get_context()) : nullptr;
  }

  // Memory from torch's allocator can move. So can a private view of a file, such as weights from
  // a checkpoint. Anything else may be shared with another process or a device.
  static bool can_map(const c10::StorageImpl& storage) {
    if (of(storage)) return true;
    const auto [begin, length] = pages_of(storage);
    {
      std::lock_guard lock(registry().mutex);
      const auto& mappings = registry().mappings;
      const auto next = mappings.lower_bound(begin + length);
      const bool overlaps = next != mappings.begin() && std::prev(next)->second->end() > begin;
      if (overlaps) return false;
    }
    return HostAllocator::get().owns(storage.data_ptr()) || is_private_view(begin, length);
  }

  // Move `storage` to `file`, unless it is in one, and release its pages. Return 0 or an errno.
  // A dry run gives no file, and then only the counts change.
  static int move_out(c10::StorageImpl& storage, const Ptr<SwapFile>& file) {
    Mapping* mapping = of(storage);
    if (!mapping) {
      void* address = const_cast<void*>(storage.data());
      mapping = new Mapping(storage);
      mapping->original_ = storage.set_data_ptr({address, mapping, &destroy, at::kCPU});
    }
    if (file && !mapping->file_) {
      if (const int reason = mapping->write_to(file)) return reason;
    }
    mapping->set_resident(false);
    mapping->release_pages();
    return 0;
  }

  int64_t absent_bytes() const { return resident_ ? 0 : length_; }
  bool is_in_file() const { return bool(file_); }

  // Code that the tape does not watch may have touched them since they were released.
  void release_pages() const {
    if (file_ && !resident_) madvise(begin_, length_, MADV_DONTNEED);
  }

  void prefetch() const {
    if (file_) madvise(begin_, length_, MADV_WILLNEED);
  }

  // One call maps all the pages, where faults would take them one by one.
  void bring_back(bool for_writing) {
    set_resident(true);
    if (!file_) return;
    // Before Linux 5.14 these give a harmless error.
    constexpr int kPopulateRead = 22, kPopulateWrite = 23;
    madvise(begin_, length_, for_writing ? kPopulateWrite : kPopulateRead);
  }

 private:
  struct Registry {
    std::recursive_mutex mutex;
    std::map<char*, Mapping*> mappings;
  };

  explicit Mapping(const c10::StorageImpl& storage)
      : is_foreign_(!HostAllocator::get().owns(storage.data_ptr())) {
    std::tie(begin_, length_) = pages_of(storage);
    std::lock_guard lock(registry().mutex);
    registry().mappings[begin_] = this;
  }

  static std::pair<char*, size_t> pages_of(const c10::StorageImpl& storage) {
    static const uintptr_t page = sysconf(_SC_PAGESIZE);
    const auto address = reinterpret_cast<uintptr_t>(storage.data());
    const uintptr_t begin = (address + page - 1) / page * page;
    const uintptr_t end = std::max((address + storage.nbytes()) / page * page, begin);
    return {reinterpret_cast<char*>(begin), end - begin};
  }

  static bool is_private_view(char* begin, size_t length) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      char *first, *last, access[5];
      unsigned long inode;
      if (sscanf(line.c_str(), "%p-%p %4s %*s %*s %lu", &first, &last, access, &inode) != 4) break;
      if (first <= begin && begin < last) {
        return begin + length <= last && inode && std::string_view(access) == "rw-p";
      }
    }
    return false;
  }

  static Registry& registry() {
    static Registry& all = *[] {
      auto unlock = [] { registry().mutex.unlock(); };
      auto forget_lock = [] { new (&registry().mutex) std::recursive_mutex; };
      HostAllocator::get();  // its handler has to run after this one, which needs its lock
      pthread_atfork(&before_fork, unlock, forget_lock);
      return new Registry;
    }();
    return all;
  }

  // After a fork, each process must keep its own contents. Private views of the file give that, so
  // long as the file never changes again. A storage that moves later is written to a new one.
  static void before_fork() {
    registry().mutex.lock();
    ++SwapFile::forks;
    for (const auto& [address, mapping] : registry().mappings) mapping->make_private();
  }

  char* end() const { return begin_ + length_; }

  bool map(int flags, int descriptor, off_t offset) const {
    const int access = PROT_READ | PROT_WRITE;
    return mmap(begin_, length_, access, flags | MAP_FIXED, descriptor, offset) != MAP_FAILED;
  }

  int write_to(const Ptr<SwapFile>& file) {
    std::lock_guard lock(registry().mutex);
    const WriteBarrier barrier(begin_, length_);
    const auto offset = file->store(begin_, length_);
    if (!offset) return errno;
    if (!map(MAP_SHARED, file->descriptor, *offset)) {
      const int reason = errno;
      file->erase(*offset, length_);
      return reason;
    }
    file_ = file;
    offset_ = *offset;
    return 0;
  }

  void make_private() {
    if (!file_) return;
    if (!map(MAP_PRIVATE, file_->descriptor, offset_)) return;
    file_ = nullptr;
    set_resident(true);
  }

  // Tell the counters, and torch's profiler, as if the pages had been freed or allocated.
  void set_resident(bool resident) {
    if (std::exchange(resident_, resident) == resident) return;
    const int64_t change = resident ? length_ : -int64_t(length_);
    if (!is_foreign_) HostAllocator::get().adjust(original_.get(), change);
    c10::reportMemoryUsageToProfiler(begin_, change, 0, 0, at::kCPU);
  }

  static void destroy(void* context) {
    const std::unique_ptr<Mapping> self(static_cast<Mapping*>(context));
    const int64_t absent = self->absent_bytes();
    {
      std::lock_guard lock(registry().mutex);
      registry().mappings.erase(self->begin_);
      if (!self->is_foreign_) {
        const bool is_ordinary = self->map(MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (is_ordinary && self->file_) self->file_->erase(self->offset_, self->length_);
      } else if (self->file_) {
        // The owner of the view may still read these bytes.
        self->map(MAP_PRIVATE, self->file_->descriptor, self->offset_);
        self->file_->retire();
      }
    }
    self->original_.clear();  // which tells the profiler of all its bytes
    if (absent) c10::reportMemoryUsageToProfiler(self->begin_, absent, 0, 0, at::kCPU);
  }

  const bool is_foreign_;
  char* begin_;
  size_t length_;
  c10::DataPtr original_;
  Ptr<SwapFile> file_;
  off_t offset_ = 0;
  bool resident_ = true;
};

}  // namespace retape
