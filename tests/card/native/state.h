// What all parts of the simulated card share: its identity, a test's settings, and the counters.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/DispatchKey.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace card {

constexpr int kDevices = 2;
constexpr size_t kMiB = 1 << 20;

// Set once, before the first tensor is made.
inline c10::DeviceType device_type = c10::kCUDA;
inline c10::DispatchKey dispatch_key = c10::DispatchKey::CUDA;

inline thread_local c10::DeviceIndex current_device = 0;

// Tests write these through ctypes, so library.py repeats the layout.
struct Settings {
  int64_t capacity[kDevices];
  int64_t taken_by_others[kDevices];
  double fraction[kDevices];
  // How many more allocations succeed before one fails. Negative for no failure.
  int64_t until_failure;
  int64_t until_host_failure;
  int64_t convolution_workspace;
  bool dry;
  bool malloc_async_statistics;
  bool capturing;
  bool ignores_stream_waits;
};
inline Settings settings;

// These only grow. Kernels are counted by name, and the host's waits by cause.
struct Counters {
  std::map<std::string, int64_t> kernels, waits;
  int64_t allocations = 0, flushes = 0;
};

// The state is never destroyed, since autograd's threads free tensors while the process exits.
inline Counters& counters = *new Counters;

// Guards all state. It is never held while a kernel runs or a tensor dies, as either may take the
// interpreter's lock.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;

}  // namespace card
