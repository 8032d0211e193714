// The states of random generators, and the rest of what a replay has to put back.
//
// A recipe keeps the state of each generator that its call drew from. A replay leaves every
// generator that the program can see as it found it.
#pragma once

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>

#include <deque>

#include "generator_state.h"

namespace retape {

inline at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

inline at::Tensor state_of(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

inline bool in_same_state(const at::Generator& a, const at::Generator& b) {
  const at::Tensor first = state_of(a), second = state_of(b);
  return !std::memcmp(first.data_ptr(), second.data_ptr(), first.nbytes());
}

inline void copy_state(at::Generator target, const at::Generator& source) {
  const at::Tensor state = state_of(source);
  std::lock_guard lock(target.mutex());
  target.set_state(state);
}

// Puts a default generator back to an earlier state for a while.
class RewoundGenerator {
 public:
  explicit RewoundGenerator(const GeneratorState& state)
      : generator_(default_generator(state.device())), before_(copy_of(generator_)) {
    copy_state(generator_, state.generator());
  }
  RewoundGenerator(const RewoundGenerator&) = delete;
  ~RewoundGenerator() { copy_state(generator_, before_); }

 private:
  at::Generator generator_, before_;
};

// Some operators take no generator, so their replay has to rewind the default one, which would give
// another thread repeated numbers. This tells whether any other thread uses that generator: its
// state then moves between two draws of the block.
class GeneratorWatch {
 public:
  void begin_block() {
    has_seen_a_block_ |= draws_ > 1;
    draws_ = 0;
    latest_.clear();
  }

  void before_draw(const at::Generator& generator) {
    const auto found = latest_.find(generator.device());
    is_shared_ |= found != latest_.end() && !in_same_state(found->second, generator);
  }

  void after_draw(const at::Generator& generator) {
    latest_[generator.device()] = copy_of(generator);
    ++draws_;
  }

  bool is_shared() const { return is_shared_; }
  bool is_known_private() const { return has_seen_a_block_ && !is_shared_; }

 private:
  std::unordered_map<c10::Device, at::Generator> latest_;
  int64_t draws_ = 0;
  bool has_seen_a_block_ = false;  // one with enough draws to tell
  bool is_shared_ = false;
};

class DefaultDtypeGuard {
 public:
  explicit DefaultDtypeGuard(caffe2::TypeMeta dtype)
      : before_(c10::get_default_dtype()), differs_(before_ != dtype) {
    if (differs_) c10::set_default_dtype(dtype);
  }
  ~DefaultDtypeGuard() {
    if (differs_) c10::set_default_dtype(before_);
  }

 private:
  caffe2::TypeMeta before_;
  bool differs_;
};

// The state around a call of somebody else's code. No schema says whether that draws random
// numbers, or heeds autocast.
class Ambient {
 public:
  // Made just before the call, for the CPU and the devices of its arguments.
  explicit Ambient(std::vector<c10::Device> devices) : dtype_(c10::get_default_dtype()) {
    devices.push_back(at::kCPU);
    for (auto device = devices.begin(); device != devices.end(); ++device) {
      if (std::find(devices.begin(), device, *device) != device) continue;  // a repeat
      before_.push_back(copy_of(default_generator(*device)));
      const auto type = device->type();
      if (at::autocast::is_autocast_available(type) && at::autocast::is_autocast_enabled(type)) {
        autocast_.emplace_back(type, at::autocast::get_autocast_dtype(type));
      }
    }
  }

  // Called just after it. Only the generators that it drew from are of any further use.
  void finish() {
    for (const auto& copy : std::exchange(before_, {})) {
      if (!in_same_state(copy, default_generator(copy.device()))) states_.emplace_back(copy);
    }
  }

  const std::vector<GeneratorState>& states() const { return states_; }

  // Puts all that back, within the tape's own neutral state, in which autocast is off.
  class Guard {
   public:
    explicit Guard(const Ambient& ambient) : dtype_(ambient.dtype_) {
      for (const auto& state : ambient.states_) rewound_.emplace_back(state);
      for (const auto& [type, dtype] : ambient.autocast_) {
        autocast_.emplace_back(type, at::autocast::get_autocast_dtype(type));
        at::autocast::set_autocast_dtype(type, dtype);
        at::autocast::set_autocast_enabled(type, true);
        at::autocast::set_autocast_cache_enabled(false);
      }
    }

    ~Guard() {
      for (auto entry = autocast_.rbegin(); entry != autocast_.rend(); ++entry) {
        at::autocast::set_autocast_dtype(entry->first, entry->second);
        at::autocast::set_autocast_enabled(entry->first, false);
      }
      at::autocast::set_autocast_cache_enabled(caches_);
    }

   private:
    DefaultDtypeGuard dtype_;
    const bool caches_ = at::autocast::is_autocast_cache_enabled();
    std::deque<RewoundGenerator> rewound_;
    std::vector<std::pair<c10::DeviceType, at::ScalarType>> autocast_;
  };

 private:
  caffe2::TypeMeta dtype_;
  std::vector<at::Generator> before_;
  std::vector<GeneratorState> states_;
  std::vector<std::pair<c10::DeviceType, at::ScalarType>> autocast_;
};

}  // namespace retape
