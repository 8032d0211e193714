// The states of random generators, and the rest of what a replay has to put back.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>

#include "tensors.h"

namespace retape {

// A state of the CPU's generator is nearly all the Mersenne Twister's table of 624 words. Each
// table follows from the one before, so a run of states can share one, and count the steps from it.
class TableSharing {
 public:
  using Table = std::array<uint32_t, at::MERSENNE_STATE_N>;
  struct Position {
    Ptr<const Table> first;
    int steps = 0;

    Table table() const {
      Table found = *first;
      for (int i = 0; i < steps; ++i) found = next(found);
      return found;
    }
  };

  Position find(const Table& table) {
    for (int tries = 0; latest_.first && tries <= kLongestSearch; ++tries) {
      if (table_ == table) return latest_;
      if (++latest_.steps > kLongestRun) break;
      table_ = next(table_);
    }
    table_ = table;
    return latest_ = {std::make_shared<const Table>(table)};
  }

 private:
  static constexpr int kLongestSearch = 16, kLongestRun = 256;

  static Table next(const Table& table) {
    at::mt19937 engine(0);
    engine.set_data({.left_ = 1, .seeded_ = true, .state_ = table});
    engine();
    return engine.data().state_;
  }

  Position latest_;
  Table table_;
};

inline at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

// Return a generator that is in the same state as `generator` is now.
inline at::Generator copy_of(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  return generator.clone();
}

inline at::Tensor state_of(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

inline bool in_same_state(const at::Generator& a, const at::Generator& b) {
  const at::Tensor first = state_of(a), second = state_of(b);
  return !std::memcmp(first.data_ptr(), second.data_ptr(), first.nbytes());
}

inline void assign(at::Generator target, const at::Generator& source) {
  const at::Tensor state = state_of(source);
  std::lock_guard lock(target.mutex());
  target.set_state(state);
}

// The state that a generator was in before a call.
class GeneratorState {
 public:
  // Nothing else may use `copy`.
  GeneratorState(at::Generator copy, TableSharing& tables) : device_(copy.device()) {
    if (!device_.is_cpu()) {
      copy_ = std::move(copy);
      return;
    }
    auto* cpu = copy.get<at::CPUGeneratorImpl>();
    const at::mt19937_data_pod data = cpu->engine().data();
    table_ = tables.find(data.state_);
    seed_ = data.seed_;
    left_ = data.left_;
    next_ = data.next_;
    next_float_ = cpu->next_float_normal_sample();
    next_double_ = cpu->next_double_normal_sample();
  }

  c10::Device device() const { return device_; }

  // Return a new generator in that state.
  at::Generator generator() const {
    if (copy_.defined()) return copy_of(copy_);
    at::Generator made = at::detail::createCPUGenerator(seed_);
    auto* cpu = made.get<at::CPUGeneratorImpl>();
    at::mt19937 engine(0);
    engine.set_data({seed_, left_, true, next_, table_.table()});
    cpu->set_engine(engine);
    cpu->set_next_float_normal_sample(next_float_);
    cpu->set_next_double_normal_sample(next_double_);
    return made;
  }

 private:
  c10::Device device_;
  at::Generator copy_;  // on an accelerator, where a state is two numbers
  TableSharing::Position table_;
  uint64_t seed_ = 0;
  int left_ = 0;
  uint32_t next_ = 0;
  std::optional<float> next_float_;
  std::optional<double> next_double_;
};

// Puts a default generator back to an earlier state for a while.
class Rewound {
 public:
  explicit Rewound(const GeneratorState& state)
      : generator_(default_generator(state.device())), before_(copy_of(generator_)) {
    assign(generator_, state.generator());
  }
  Rewound(const Rewound&) = delete;
  ~Rewound() { assign(generator_, before_); }

 private:
  at::Generator generator_, before_;
};

// Some operators take no generator, so their replay has to rewind the default one, which would give
// another thread repeated numbers. This tells whether any other thread uses that generator: its
// state then moves between two draws of the block.
class DrawingAlone {
 public:
  void begin_block() {
    is_proven_ = is_proven_ || (draws_ > 1);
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
  bool is_likely() const { return is_proven_ && !is_shared_; }

 private:
  std::unordered_map<c10::Device, at::Generator> latest_;
  int64_t draws_ = 0;
  bool is_proven_ = false, is_shared_ = false;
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
      if (std::find(devices.begin(), device, *device) != device) continue;
      before_.push_back(copy_of(default_generator(*device)));
      const auto type = device->type();
      if (at::autocast::is_autocast_available(type) && at::autocast::is_autocast_enabled(type)) {
        autocast_.emplace_back(type, at::autocast::get_autocast_dtype(type));
      }
    }
  }

  // Called just after it. Only the generators that it drew from are of any further use.
  void finish(TableSharing& tables) {
    for (const auto& copy : std::exchange(before_, {})) {
      if (!in_same_state(copy, default_generator(copy.device())))
        states_.emplace_back(copy, tables);
    }
  }

  std::vector<c10::Device> drawn_on() const {
    std::vector<c10::Device> devices;
    for (const auto& state : states_) devices.push_back(state.device());
    return devices;
  }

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
    std::deque<Rewound> rewound_;
    std::vector<std::pair<c10::DeviceType, at::ScalarType>> autocast_;
  };

 private:
  caffe2::TypeMeta dtype_;
  std::vector<at::Generator> before_;
  std::vector<GeneratorState> states_;
  std::vector<std::pair<c10::DeviceType, at::ScalarType>> autocast_;
};

}  // namespace retape
