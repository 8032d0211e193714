// The simulated card's interface to Python, which calls it through ctypes. It cannot be an
// extension module, since torch settles whether it has CUDA while it is imported.
#include <sstream>

#include "operators.h"

namespace {

// Python copies the text before this thread asks for more.
const char* keep(std::string text) {
  static thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

std::string as_json(const std::map<std::string, int64_t>& counts) {
  std::vector<std::string> items;
  for (const auto& [name, count] : counts) items.push_back(c10::str('"', name, "\":", count));
  return "{" + c10::Join(",", items) + "}";
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

card::Settings* card_settings() {
  return &card::settings;
}

// Before `import torch`.
void card_plug_in(bool as_cuda) {
  using namespace card;
  if (as_cuda) {
    at::CUDAHooksRegistry()->Register(
        "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<CudaHooks>(); });
  } else {
    device_type = c10::kPrivateUse1;
    dispatch_key = c10::DispatchKey::PrivateUse1;
    at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
  }
  c10::impl::DeviceGuardImplRegistrar(device_type, new Guard);
  c10d::TimerRegistry()->Register(device_type,
                                  [](c10::Device) { return std::make_unique<NoTimer>(); });
  c10::SetAllocator(device_type, &allocator, /*priority=*/1);
  at::setHostAllocator(device_type, &pinned, /*priority=*/1);
  c10::SetCPUAllocator(&cpu_allocator, /*priority=*/1);
}

void card_register_operators() {
  card::register_operators();
}

void card_set_default_generator(c10::GeneratorImpl* generator) {
  auto owned = c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator);
  card::default_generators[generator->device().index()] = at::Generator(std::move(owned));
}

// False if there is no room.
bool card_resize_storage(c10::StorageImpl* storage, size_t nbytes) {
  try {
    card::reallocate(*storage, nbytes, *storage);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

bool card_pin(char* address, size_t size) {
  return card::pinned.pin(address, size);
}

bool card_unpin(char* address) {
  return card::pinned.unpin(address);
}

int64_t card_pinned_bytes() {
  return card::pinned.total_bytes();
}

const char* card_pinned_statistics() {
  const at::HostStats stats = card::pinned.get_stats();
  auto entry = [](const char* name, const c10::CachingAllocator::Stat& stat) {
    return c10::str('"', name, "\":",
                    as_json({{"current", stat.current},
                             {"peak", stat.peak},
                             {"allocated", stat.allocated},
                             {"freed", stat.freed}}));
  };
  return keep(c10::str("{", entry("allocations", stats.allocations), ",",
                       entry("allocated_bytes", stats.allocated_bytes), ",",
                       entry("active_requests", stats.active_requests), ",",
                       entry("active_bytes", stats.active_bytes), "}"));
}

const char* card_counters() {
  using card::counters;
  std::lock_guard lock(card::mutex);
  return keep(c10::str("{\"kernels\":", as_json(counters.kernels), ",\"waits\":",
                       as_json(counters.waits), ",\"allocations\":", counters.allocations,
                       ",\"host_allocations\":", card::cpu_allocator.allocations.load(),
                       ",\"flushes\":", counters.flushes, "}"));
}

const char* card_take_races() {
  std::lock_guard lock(card::mutex);
  return keep(c10::Join("\n", card::streams.take_races()));
}
}
#pragma GCC visibility pop
