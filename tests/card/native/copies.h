// copy_, with the waits and barriers of aten/src/ATen/native/cuda/Copy.cu.
#pragma once

#include "dry.h"
#include "runtime.h"

namespace card {

inline void copy_now(const Tensor& to, const Tensor& from) {
  if (settings.dry && !(dry::holds_data(to) && dry::holds_data(from))) return dry::clear(to);
  InsideKernel inside;
  cpu_stand_in(to).copy_(cpu_stand_in(from));
}

inline bool is_memcpy(const Tensor& to, const Tensor& from) {
  return to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
         to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg() &&
         to.is_non_overlapping_and_dense() &&
         (to.strides() == from.strides() || (to.is_contiguous() && from.is_contiguous()));
}

// It runs on the source's stream, with a barrier each way if the target has another.
inline void copy_on_card(const Tensor& to, const Tensor& from) {
  {
    std::lock_guard lock(mutex);
    const int source = current_stream(from.get_device());
    const int target = current_stream(to.get_device());
    streams.wait(source, streams.clock(target));
    streams.launch(source, "copy_");
    access(source, from, /*writes=*/false);
    access(source, to, /*writes=*/true);
    streams.wait(target, streams.clock(source));
  }
  copy_now(to, from);
}

inline void copy_across(const Tensor& to, const Tensor& from, bool non_blocking) {
  const bool is_download = to.is_cpu();
  const Tensor& on_host = is_download ? to : from;
  const c10::Device device = is_download ? from.device() : to.device();
  const std::string name = is_download ? "copy to host" : "copy to device";
  const int stream = current_stream(device.index());
  const bool is_pinned = pinned.contains(span_of(on_host));
  const bool has_data = !settings.dry || (dry::holds_data(to) && dry::holds_data(from));
  const bool is_late = non_blocking && is_pinned && has_data && is_memcpy(to, from);
  // The driver stages pageable memory: an upload returns once it has been read, and a download
  // once it has been written.
  const bool is_direct = is_pinned && on_host.is_non_overlapping_and_dense();
  const bool waits = !non_blocking || (is_download && !is_direct);
  {
    std::lock_guard lock(mutex);
    if (is_late) {
      streams.launch_late_copy(stream, name, span_of(to), span_of(from).begin);
    } else {
      streams.launch(stream, name);
    }
    access(stream, is_download ? from : to, /*writes=*/!is_download);
    if (is_pinned) access(stream, on_host, /*writes=*/is_download);
    if (waits) {
      streams.host_waits(streams.clock(stream), name);
    } else {
      void* context = on_host.storage().data_ptr().get_context();
      pinned.record_event(span_of(on_host).begin, context, Guard().getStream(device));
    }
  }
  if (!is_late) copy_now(to, from);
}

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  TORCH_CHECK(!to._is_zerotensor(), "ZeroTensors are immutable.");
  if (from._is_zerotensor()) return to.zero_();
  if (!to.numel() || to.is_same(from)) return to;
  if (is_on_card(to) && is_on_card(from)) {
    copy_on_card(to, from);
  } else {
    copy_across(to, from, non_blocking);
  }
  return to;
}

}  // namespace card
