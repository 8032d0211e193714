// Locks, streams, and the state of the dispatcher in which the tape's own tensor code runs.
//
// No thread waits for the lock of a store while it holds the GIL, so the two cannot deadlock.
#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "tensors.h"

namespace retape {

inline int64_t backward_id() {
  return torch::autograd::get_current_graph_task_id();
}

// How many locks of stores this thread holds. Their state may be half changed meanwhile.
inline thread_local int locks_held = 0;

// A reentrant lock for code that holds the GIL. Only waiting for it lets the GIL go.
class Lock {
 public:
  void lock() {
    const auto self = std::this_thread::get_id();
    if (owner_ != self) {
      if (!mutex_.try_lock()) {
        py::gil_scoped_release unlocked;
        mutex_.lock();
      }
      owner_ = self;
    }
    ++depth_;
    ++locks_held;
  }

  void unlock() {
    --locks_held;
    if (--depth_) return;
    owner_ = {};
    mutex_.unlock();
  }

 private:
  std::mutex mutex_;
  std::thread::id owner_;
  int depth_ = 0;
};

using Locked = std::lock_guard<Lock>;

// Sets a variable for the length of a scope.
template <class T>
class ScopedValue {
 public:
  ScopedValue(T& variable, T value)
      : variable_(variable), before_(std::exchange(variable, value)) {}
  ScopedValue(const ScopedValue&) = delete;
  ~ScopedValue() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

// Dispatches as the top level of a script does: no autocast, vmap or recorder.
class NeutralDispatch {
 public:
  NeutralDispatch() : guard_(keys()) {}

 private:
  static c10::impl::LocalDispatchKeySet keys() {
    auto keys = c10::impl::tls_local_dispatch_key_set();
    keys.included_ =
        keys.included_ - DispatchKeySet({DispatchKey::VmapMode, DispatchKey::FuncTorchVmapMode,
                                         DispatchKey::FuncTorchDynamicLayerFrontMode,
                                         DispatchKey::FuncTorchDynamicLayerBackMode});
    keys.excluded_ = c10::default_excluded_set | DispatchKeySet(kRecorderKey);
    return keys;
  }

  c10::impl::ForceDispatchKeyGuard guard_;
};

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// The stream on which a block computes, for each accelerator. Any other is a side stream.
class MainStreams {
 public:
  void clear() { streams_.clear(); }
  bool is_empty() const { return streams_.empty(); }

  // The first stream that is seen on a device becomes its main one.
  bool is_current(c10::Device device) {
    if (device.is_cpu()) return true;
    const c10::Stream now = current_stream(device);
    for (const auto& stream : streams_) {
      if (stream.device() == now.device()) return stream == now;
    }
    streams_.push_back(now);
    return true;
  }

  // Makes them current, so that a checksum or a copy is ordered after the kernel that it reads.
  class Guard {
   public:
    explicit Guard(const MainStreams& main) {
      if (!main.streams_.empty()) guard_.emplace(main.streams_);
    }

   private:
    std::optional<c10::MultiStreamGuard> guard_;
  };

 private:
  std::vector<c10::Stream> streams_;
};

// Runs `body`, which calls Python, from code that may hold no GIL and knows only torch's errors.
template <class Body>
auto with_python(Body body) {
  py::gil_scoped_acquire gil;
  try {
    return body();
  } catch (py::error_already_set& error) {
    error.restore();
    python_error raised;
    raised.persist();
    throw std::move(raised);
  }
}

}  // namespace retape
