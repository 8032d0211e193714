// Running a call within a tape's limits, and recovering when memory runs out all the same.
//
// The CPU's allocator may evict only while its thread holds no lock of a store, since the state of
// that store could be half changed.
#pragma once

#include <ATen/Parallel.h>

#include "limiter.h"

namespace retape {

using Results = c10::SmallVector<c10::StorageImpl*, 4>;

// The tape whose step this thread is in: from the start of a block, or from an unpacking, on.
inline thread_local Weak<Store> store_of_step;
inline thread_local Weak<Limiter> host_limiter;

inline Ptr<Limiter> find_limiter(const Store& store, c10::Device device) {
  for (const auto& limiter : store.limiters) {
    if (limiter->device == device) return limiter;
  }
  return nullptr;
}

// Return the limiter of `device`, if it has one. An accelerator gets one when it first computes.
inline Ptr<Limiter> limiter_of(Store& store, c10::Device device) {
  Ptr<Limiter> found = find_limiter(store, device);
  if (found || !store.has_peak || device.is_cpu() || !store.open) return found;
  store.listener.call("device_used", device);
  return find_limiter(store, device);
}

inline void join_step(Store& store) {
  store_of_step = store.weak_from_this();
  host_limiter = find_limiter(store, at::kCPU);
}

// Free something after an allocation has failed, more with each attempt. Return whether to try
// again. The first retry needs nothing freed, as the cause may have been another thread's.
inline bool recover(Store& store, c10::Device device, int64_t nbytes, int attempt) {
  constexpr int64_t kLeast = 1 << 20;
  if (!store.is_limited()) return false;
  MainStreams::Guard main(store.streams);
  if (!store.busy) store.poll(true);
  Working working(store);
  if (!attempt) store.listener.call("ran_out", device, nbytes);
  nbytes = std::max(nbytes, kLeast) << std::min(attempt, 16);
  const Ptr<Limiter> limiter = find_limiter(store, device);
  const bool moves = limiter && limiter->moves();
  if (moves) {
    if (limiter->pager.cancel_arrivals()) return true;
    if (store.listener.call<bool>("free", device, nbytes, /*only_if_cheap=*/true)) return true;
    if (limiter->move_out(nbytes)) return true;
  }
  return store.listener.call<bool>("free_by_any_means", device, nbytes) || !attempt;
}

// Call this in a handler. Python's kernels and actions raise the same error in their own way.
inline bool is_out_of_memory() {
  const py::handle in_python = python->out_of_memory;
  try {
    throw;
  } catch (const c10::OutOfMemoryError&) {
    return true;
  } catch (const py::error_already_set& error) {
    return error.matches(in_python);
  } catch (const python_error& error) {
    return PyErr_GivenExceptionMatches(error.type ? error.type : PyErr_Occurred(), in_python.ptr());
  } catch (...) {
    return false;
  }
}

// Run `body`, which returns its results, within the limit of `device`. If an accelerator runs out
// of memory and `reset` can undo the start of the call, free something and run it again. The caller
// holds the GIL.
template <class Body, class Reset>
void run_within_limit(Store& store, c10::Device device, const CallInfo& info, Body body,
                      Reset reset) {
  for (int attempt = 0;; ++attempt) {
    Ptr<Limiter> limiter;
    bool has_started = false;
    try {
      {
        Locked locked(store.lock);
        limiter = limiter_of(store, device);
        if (limiter) limiter->begin_call(info);
      }
      has_started = true;
      const Results results = body();
      Locked locked(store.lock);
      if (limiter) std::exchange(limiter, nullptr)->end_call(results);
      return;
    } catch (...) {
      Locked locked(store.lock);
      auto unpin = c10::make_scope_exit([&] {
        if (limiter) limiter->abandon_call();
      });
      if (device.is_cpu() || !is_out_of_memory()) throw;
      if (has_started && !reset()) throw;
      int64_t nbytes = info.estimate;
      if (!has_started) {
        for (const auto& input : info.inputs) nbytes += far_bytes(*input.storage);
      }
      if (!recover(store, device, nbytes, attempt)) throw;
    }
  }
}

// Runs `body` for the tape whose step this thread is in, if it is safe to evict from here.
template <class Body>
bool from_allocator(Body body) {
  if (locks_held || store_of_step.expired()) return false;
  if (at::in_parallel_region() || !Py_IsInitialized()) return false;
  return with_python([&] {
    const Ptr<Store> store = store_of_step.lock();
    if (!store || (!store->is_watching && store->ledger->values.empty())) return false;
    const py::object alive = store->listener.object();
    if (alive.is_none()) return false;
    Locked locked(store->lock);
    return body(*store);
  });
}

inline void HostAllocator::before_allocation(int64_t nbytes) {
  const Ptr<Limiter> limiter = host_limiter.lock();
  if (!limiter) return;
  const bool trims = limiter->is_time_to_trim(nbytes);
  if (!trims && limiter->has_room_for(nbytes)) return;
  from_allocator([&](Store& store) {
    limiter->make_room(nbytes);
    if (trims) {
      limiter->pager.release_touched();
      store.listener.call("trim_heap", nbytes);
    }
    return true;
  });
}

inline bool HostAllocator::after_failure(int64_t nbytes, int attempt) {
  if (!attempt && locks_held) return true;  // the tape's own small allocations can only try again
  return from_allocator([&](Store& store) { return recover(store, at::kCPU, nbytes, attempt); });
}

}  // namespace retape
