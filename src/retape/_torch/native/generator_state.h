// The state of a random generator, kept in a few dozen bytes.
//
// A state of the CPU's generator is nearly all the Mersenne Twister's table of 624 words, which is
// more than a small draw itself. Each table follows from the one before, so a run of states can
// share one, and count the steps from it. A table is shared only after comparing all its words.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <array>
#include <mutex>

#include "pool.h"

namespace retape {

// Return a generator that is in the same state as `generator` is now.
inline at::Generator copy_of(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  return generator.clone();
}

// A table of the Mersenne Twister, as a number of steps from a shared one.
class SharedTable {
 public:
  using Table = std::array<uint32_t, at::MERSENNE_STATE_N>;

  // The caller holds the GIL, which guards the latest table.
  static SharedTable of(const Table& table) {
    constexpr int kLongestSearch = 16, kLongestRun = 256;
    static SharedTable latest;
    static Table latest_table;
    for (int tries = 0; latest.first_ && tries <= kLongestSearch; ++tries) {
      if (latest_table == table) return latest;
      if (++latest.steps_ > kLongestRun) break;
      latest_table = next(latest_table);
    }
    latest.first_ = std::make_shared<const Table>(table);
    latest.steps_ = 0;
    latest_table = table;
    return latest;
  }

  Table table() const {
    Table found = *first_;
    for (int i = 0; i < steps_; ++i) found = next(found);
    return found;
  }

 private:
  static Table next(const Table& table) {
    at::mt19937 engine(0);
    engine.set_data({.left_ = 1, .seeded_ = true, .state_ = table});
    engine();
    return engine.data().state_;
  }

  Ptr<const Table> first_;
  int steps_ = 0;
};

class GeneratorState {
 public:
  // Nothing else may use `copy`.
  explicit GeneratorState(at::Generator copy) : device_(copy.device()) {
    if (!device_.is_cpu()) {
      copy_ = std::move(copy);
      return;
    }
    auto* cpu = copy.get<at::CPUGeneratorImpl>();
    const at::mt19937_data_pod data = cpu->engine().data();
    table_ = SharedTable::of(data.state_);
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
  SharedTable table_;
  uint64_t seed_ = 0;
  int left_ = 0;
  uint32_t next_ = 0;
  std::optional<float> next_float_;
  std::optional<double> next_double_;
};

}  // namespace retape
