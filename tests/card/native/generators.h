// Random generators whose state is a seed and an offset, as on CUDA. The numbers are the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "state.h"

namespace card {

struct RandomState {
  uint64_t seed = c10::default_rng_seed_val;
  uint64_t offset = 0;

  at::Generator on_cpu() const {
    // The CPU's engine keeps only 32 bits of a seed, so all bits are mixed into those.
    const uint64_t mixed = (seed * 0x9e3779b97f4a7c15 + offset + 1) * 0xbf58476d1ce4e5b9;
    return at::detail::createCPUGenerator(mixed >> 32);
  }
};

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({device_type, device}, c10::DispatchKeySet(dispatch_key)) {}

  // Return the state for one kernel, and move past it.
  RandomState draw() {
    std::lock_guard lock(mutex_);
    return std::exchange(state_, {state_.seed, state_.offset + 4});
  }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(state_), "RNG state is wrong size");
    std::memcpy(&state_, state.data(), sizeof(state_));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto state = at::detail::empty_cpu({sizeof(state_)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(state_));
    return state.getIntrusivePtr();
  }

 private:
  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->state_ = state_;
    return copy;
  }

  RandomState state_;
};

// Python makes these, since torch.cuda.default_generators must be the same objects.
inline at::Generator* default_generators = new at::Generator[kDevices];

}  // namespace card
