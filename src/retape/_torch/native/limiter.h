// Keeping all the tensor memory of one device under a ceiling, and recovering when it runs out.
//
// Nothing is evicted until its room is wanted. On the CPU that is known exactly, since the
// allocator asks first. An accelerator's allocator cannot, so room is made before each operator.
// Shapes give an estimate of what that takes. Kernels differ in their workspace, so what they
// really take is measured, and kept as a ratio to the estimate, which carries over to other sizes.
#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/function.h>

#include <bit>

#include "meter.h"
#include "store.h"

namespace retape {

// The operator, region or replay that this thread is running, for messages.
struct RunningCall {
  const char* pass = nullptr;
  py::handle name;
};
inline thread_local RunningCall running_call;

// The tape whose step this thread is in: from the start of a block, or from an unpacking, on.
inline thread_local Weak<Store> stepping;

class Limiter {
 public:
  const c10::Device device;
  int64_t highest = 0;  // the most that was measured in this step
  Timeline timeline;
  // Of the worst moment at which too little could be evicted.
  struct {
    int64_t nbytes = 0, held = 0;
    std::string call, pass;
  } shortfall;

  Limiter(Store& store, c10::Device on) : device(on), store_(store), device_counter_(on) {}

  // On the CPU, `lasting` are the tensors that count although they are older than the step.
  void begin_step(const std::vector<at::Tensor>& lasting) {
    if (device.is_cpu()) {
      if (!host_counter_ || !store_.ledger->held) host_counter_.emplace();
      find_uncounted(lasting);
    }
    read(false);
    highest = 0;
    timeline = {};
    shortfall = {};
    calls_.clear();
    stuck_at_.reset();
    in_backward_ = false;
    // A whole step has shown the worst call of each kind. What only an earlier one took, as an
    // autotuner does once, is forgotten.
    for (auto& [key, ratio] : ratios_) {
      if (ratio.seen >= 0) ratio = {.expected = ratio.seen, .margin = 0};
    }
  }

  void begin_backward() {
    in_backward_ = true;
    forget_freed();  // `zero_grad` may come between the passes
  }

  void set_ceiling(int64_t nbytes) { ceiling_ = nbytes; }
  int64_t ceiling() const { return ceiling_; }
  int64_t lasting() const { return lasting_; }

  int64_t level() { return device.is_cpu() ? lasting_ + host_counter_->level() : measure(); }

  // Update the records, and return the bytes now.
  int64_t measure(bool after_one_operator = false) {
    const auto [level, high] = read(after_one_operator);
    highest = std::max(highest, high);
    timeline.add(high, in_backward_);
    for (Call& call : calls_) call.taken = std::max(call.taken, high - call.level);
    return level;
  }

  // Evict until `nbytes` more fit under the ceiling, or nothing more can go.
  void make_room(int64_t nbytes) {
    int64_t now = level();
    if (now + nbytes <= ceiling_) return;
    const int64_t before = now;
    MainStreams::Guard main(store_.streams);
    if (store_.open && !store_.busy) store_.poll(false);
    // A tensor that the caller still holds frees nothing when it goes, so look again.
    while ((now = level()) + nbytes > ceiling_) {
      if (stuck_at_ == store_.ledger->fingerprint ||
          !store_.listener.free(device, now + nbytes - ceiling_)) {
        stuck_at_ = store_.ledger->fingerprint;
        note_shortfall(now + nbytes);
        break;
      }
    }
    for (Call& call : calls_) call.level -= before - now;
  }

  // The two ends of a call on an accelerator. Calls nest.
  void begin_call(py::handle name, int64_t estimate) {
    Ratio& ratio = ratio_of(name, estimate);
    make_room(int64_t(estimate * ratio.expected));
    calls_.push_back({&ratio, estimate, device_counter_.read(false).level});
  }

  void end_call(bool is_one_operator) {
    if (calls_.empty()) return;
    measure(is_one_operator);
    const Call call = calls_.back();
    calls_.pop_back();
    if (!call.estimate) return;
    Ratio& ratio = *call.ratio;
    ratio.seen = std::max(ratio.seen, double(call.taken) / call.estimate);
    ratio.expected =
        ratio.margin ? ratio.seen + ratio.margin : std::max(ratio.expected, ratio.seen);
  }

  void abandon_call() {
    if (!calls_.empty()) calls_.pop_back();
  }

  // This much runs for each allocation on the CPU, and without the GIL.
  bool has_room_for(int64_t nbytes) const {
    return lasting_ + host_counter_->level() + nbytes <= ceiling_;
  }
  bool is_time_to_trim(int64_t nbytes) {
    if (untrimmed_.fetch_add(nbytes, std::memory_order_relaxed) + nbytes < kTrimEvery) return false;
    untrimmed_ = 0;
    return true;
  }

 private:
  // The ratio to assume until one has been measured. Convolutions, and code that is not an ATen
  // operator, hold large temporaries.
  static constexpr double kUnmeasured = 2, kUnmeasuredOpaque = 4;
  // Added to a measured ratio during its first step, when a worse call may be yet to come.
  static constexpr double kMargin = 0.25;
  static constexpr int64_t kTrimEvery = 1 << 25;

  struct Ratio {
    double expected, margin = kMargin, seen = -1;
  };
  struct Call {
    Ratio* ratio;
    int64_t estimate, level, taken = 0;
  };

  Reading read(bool after_one_operator) {
    if (!device.is_cpu()) return device_counter_.read(after_one_operator);
    const auto [level, high] = host_counter_->read();
    return {lasting_ + level, lasting_ + high};
  }

  void find_uncounted(const std::vector<at::Tensor>& tensors) {
    uncounted_.clear();
    ska::flat_hash_set<const void*> seen;
    seen.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.is_cpu() || !is_plain(tensor)) continue;
      const void* address = tensor.storage().data();
      if (!seen.insert(address).second || host_counter_->counts(address)) continue;
      uncounted_.emplace_back(tensor.storage().getWeakStorageImpl(), tensor.storage().nbytes());
    }
    forget_freed();
  }

  void forget_freed() {
    int64_t total = 0;
    for (const auto& [storage, nbytes] : uncounted_) total += storage.expired() ? 0 : nbytes;
    lasting_ = total;
  }

  void note_shortfall(int64_t nbytes) {
    if (nbytes <= shortfall.nbytes) return;
    shortfall = {nbytes, store_.ledger->held};
    if (running_call.pass) {
      shortfall.call = running_call.name.cast<std::string>();
      shortfall.pass = running_call.pass;
    } else if (const auto node = torch::autograd::get_current_node()) {
      shortfall.call = node->name();
      shortfall.pass = "backward";
    }
  }

  Ratio& ratio_of(py::handle name, int64_t estimate) {
    const uint64_t key = mix(py::hash(name), std::bit_width(uint64_t(estimate)));
    auto [found, is_new] = ratios_.try_emplace(key);
    if (is_new) {
      const auto text = name.cast<std::string>();
      const bool opaque = !text.starts_with("aten.") || text.find("conv") != text.npos;
      found->second = {opaque ? kUnmeasuredOpaque : kUnmeasured};
    }
    return found->second;
  }

  Store& store_;
  std::atomic<int64_t> ceiling_ = std::numeric_limits<int64_t>::max();
  std::optional<uint64_t> stuck_at_;  // the fingerprint at which nothing could be evicted
  bool in_backward_ = false;

  std::optional<HostAllocator::Counter> host_counter_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, int64_t>> uncounted_;
  std::atomic<int64_t> lasting_ = 0, untrimmed_ = 0;

  DeviceCounter device_counter_;
  std::unordered_map<uint64_t, Ratio> ratios_;  // its entries never move
  std::vector<Call> calls_;
};

// Return the limiter of `device`, if it has one. An accelerator gets one when it first computes.
inline Limiter* limiter_of(Store& store, c10::Device device) {
  auto find = [&]() -> Limiter* {
    for (const auto& limiter : store.limiters) {
      if (limiter->device == device) return limiter.get();
    }
    return nullptr;
  };
  if (Limiter* found = find()) return found;
  if (!store.has_peak || device.is_cpu() || device.is_meta()) return nullptr;
  store.listener.device_used(device);
  return find();
}

inline bool is_limited(const Store& store) {
  return store.has_peak || store.budget != std::numeric_limits<double>::infinity();
}

// Free something after an allocation has failed. Return whether to try again.
inline bool recover(Store& store, c10::Device device, int64_t nbytes, int attempt) {
  if (!is_limited(store)) return false;
  MainStreams::Guard main(store.streams);
  if (!store.busy) store.poll(true);
  Working working(store);
  return store.listener.out_of_memory(device, nbytes, attempt);
}

// Call this in a handler. Python's kernels and actions raise the same error in their own way.
inline bool is_out_of_memory() {
  const py::object in_python = py::module_::import("torch").attr("OutOfMemoryError");
  try {
    throw;
  } catch (const c10::OutOfMemoryError&) {
    return true;
  } catch (const py::error_already_set& error) {
    return error.matches(in_python.ptr());
  } catch (const python_error& error) {
    return error.type && PyErr_GivenExceptionMatches(error.type, in_python.ptr());
  } catch (...) {
    return false;
  }
}

// Run `body`, which takes about `estimate` bytes on an accelerator, within that device's limit. If
// it runs out of memory and `reset` can undo its start, free something and run it again. The caller
// holds the GIL.
template <class Body, class Reset>
void run_on_accelerator(Store& store, c10::Device device, py::handle name, int64_t estimate,
                        bool is_one_operator, Body body, Reset reset) {
  for (int attempt = 0;; ++attempt) {
    Ptr<Limiter> limiter;
    {
      Locked locked(store.lock);
      if (Limiter* found = limiter_of(store, device)) {
        limiter = Ptr<Limiter>(store.shared_from_this(), found);
        limiter->begin_call(name, estimate);
      }
    }
    try {
      body();
    } catch (...) {
      Locked locked(store.lock);
      if (limiter) limiter->abandon_call();
      if (is_out_of_memory() && reset() && recover(store, device, estimate, attempt)) continue;
      throw;
    }
    Locked locked(store.lock);
    if (limiter) limiter->end_call(is_one_operator);
    return;
  }
}

// Runs `body` for the tape whose step this thread is in, if it is safe to evict from here.
template <class Body>
bool from_allocator(Body body) {
  if (locks_held || stepping.expired() || at::in_parallel_region() || !Py_IsInitialized()) {
    return false;
  }
  return with_python([&] {
    const Ptr<Store> store = stepping.lock();
    if (!store) return false;
    const py::object alive = store->listener.object();
    if (alive.is_none()) return false;
    Locked locked(store->lock);
    return body(*store);
  });
}

// The CPU's limiter of that tape. Only its own thread replaces it.
inline thread_local Weak<Limiter> host_limiter;

inline void begin_stepping(Store& store) {
  stepping = store.weak_from_this();
  host_limiter.reset();
  for (const auto& limiter : store.limiters) {
    if (limiter->device.is_cpu()) host_limiter = limiter;
  }
}

inline void HostAllocator::before_allocation(int64_t nbytes) {
  Ptr<Limiter> limiter = host_limiter.lock();
  if (!limiter) return;
  const bool trims = limiter->is_time_to_trim(nbytes);
  if (!trims && limiter->has_room_for(nbytes)) return;
  from_allocator([&](Store& store) {
    if (store.ledger->values.empty()) return false;
    NeutralDispatch neutral;
    limiter->make_room(nbytes);
    if (trims) store.listener.trim_heap(nbytes);
    return true;
  });
}

inline bool HostAllocator::after_failure(int64_t nbytes, int attempt) {
  return from_allocator([&](Store& store) { return recover(store, at::kCPU, nbytes, attempt); });
}

}  // namespace retape
