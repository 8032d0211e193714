// The interfaces through which torch finds a device, its streams and its events.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "generators.h"
#include "host_memory.h"

namespace card {

inline c10::DeviceIndex or_current(c10::DeviceIndex device) {
  TORCH_CHECK(device < kDevices, "CUDA error: invalid device ordinal");
  return device < 0 ? current_device : device;
}

inline c10::Stream make_stream(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {device_type, or_current(device.index())}, id);
}

// An event is a copy of its stream's clock.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {device_type, current_device}; }
  void setDevice(Device device) const override { current_device = or_current(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }

  Device exchangeDevice(Device device) const override {
    return {device_type, std::exchange(current_device, or_current(device.index()))};
  }

  Stream getStream(Device device) const override {
    return make_stream(device, current_stream_ids[or_current(device.index())]);
  }

  Stream getDefaultStream(Device device) const override { return make_stream(device, 0); }

  // CUDA too hands out the streams of a fixed pool in turn.
  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> made;
    return make_stream(device, 1 + made++ % kPooledStreams);
  }

  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }

  Stream exchangeStream(Stream stream) const override {
    auto& current = current_stream_ids[stream.device_index()];
    return make_stream(stream.device(), std::exchange(current, stream.id()));
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = streams.clock(stream_number(stream));
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }

  void block(void* event, const Stream& stream) const override {
    std::lock_guard lock(mutex);
    if (!event || settings.ignores_stream_waits) return;
    streams.wait(stream_number(stream), *static_cast<Clock*>(event));
  }

  // Not marked as an override, since older versions of torch do not ask.
  bool isStreamCapturing(const Stream&) const { return settings.capturing; }

  bool queryEvent(void* event) const override {
    std::lock_guard lock(mutex);
    return !event || streams.query(*static_cast<Clock*>(event));
  }

  bool queryStream(const Stream& stream) const override {
    std::lock_guard lock(mutex);
    return streams.query(streams.clock(stream_number(stream)));
  }

  void synchronizeEvent(void* event) const override {
    std::lock_guard lock(mutex);
    if (event) streams.host_waits(*static_cast<Clock*>(event), "event");
  }

  void synchronizeStream(const Stream& stream) const override {
    std::lock_guard lock(mutex);
    streams.host_waits(streams.clock(stream_number(stream)), "stream");
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    std::lock_guard lock(mutex);
    streams.host_waits_for_device(or_current(device), "device");
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    allocator.recordStream(data, stream);
  }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }

  bool isPinnedPtr(const void* address) const override { return pinned.contains(byte_at(address)); }

  c10::Device getDeviceFromPtr(void* address) const override {
    return {device_type, allocator.device_of(byte_at(address)).value_or(current_device)};
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generators[or_current(device)];
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(device);
  }

 private:
  static Span byte_at(const void* address) {
    char* begin = static_cast<char*>(const_cast<void*>(address));
    return {begin, begin + 1};
  }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  c10::DeviceIndex current_device() const override { return card::current_device; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &allocator; }
};

// DistributedDataParallel insists on a timer for CUDA.
struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace card
