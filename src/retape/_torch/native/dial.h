// Making room before each call. The twin of saved/runtime/engine/dial.py, which has the reasons.
#pragma once

#include <bit>

#include "meter.h"
#include "store.h"

namespace retape {

class Dial {
 public:
  std::shared_ptr<Counter> counter;
  int64_t lasting = 0, ceiling = 0, highest = 0, held_then = 0;
  bool in_backward = false;
  py::object during = py::none();
  Timeline timeline;

  explicit Dial(Store& store) : store_(store) {}

  void begin_block() {
    if (store_.journal->values.empty() || nodes_.size() > kMostNodes) nodes_.clear();
    running_.reset(), function_.reset(), asked_.reset();
    trailing_ = highest = held_then = 0, timeline = {}, in_backward = false, during = py::none();
  }

  // `key` stands for an operator and its shapes. If it is new, Python has to estimate the call.
  bool before_known(uint64_t key) {
    auto found = needs_.find(key);
    if (found == needs_.end()) return asked_ = key, false;
    const Need need = found->second;
    before(need, at::sequence_number::peek() + 1);  // autograd has yet to make its node
    return true;
  }

  void before_operator(py::object name, int64_t forward, int64_t backward) {
    const Need need{std::move(name), forward, backward};
    if (needs_.size() > kMostNeeds) needs_.clear();
    if (auto key = std::exchange(asked_, {})) needs_[*key] = need;
    before(need, at::sequence_number::peek());
  }

  void before_function(py::object name, int64_t forward) {
    expect({"forward", name}, forward, measure());
    function_ = std::exchange(running_, {});
  }

  void after_function(py::object name, int64_t backward) {
    measure();
    note_node(name, backward, at::sequence_number::peek());
  }

  void end_forward() {
    const Kind kind{"backward", py::str("the loss")};
    const int64_t need = latest_need_ + trailing_;
    Ratio& ratio = ratio_of(kind, need);
    if (ratio.seen < 0 && store_.saves_made != saves_) ratio.expected = 0;
    expect(kind, need, measure());
  }

  void before_node(int64_t position) {
    for (int64_t place : {position, position - 1, position + 1}) {
      if (auto found = nodes_.find(place); found != nodes_.end()) {
        const auto [kind, estimate] = found->second;
        return expect(kind, estimate, measure(position), position);
      }
    }
  }

  void before_replay(const py::object& name, int64_t written) {
    expect({"replay", name}, 2 * written, measure(store_.node));
  }

  void end_backward() {
    measure();
    for (auto& [key, ratio] : ratios_) {
      if (ratio.seen >= 0) ratio.expected = ratio.seen, ratio.margin = 0;
    }
  }

 private:
  static constexpr double kUnmeasured = 1.5, kUnmeasuredOpaque = 4, kMargin = 0.25;
  static constexpr int64_t kTidyEvery = 1 << 25;
  static constexpr size_t kMostNodes = 1 << 18, kMostNeeds = 1 << 16;
  using Node = std::optional<int64_t>;

  struct Kind {
    const char* pass;
    py::object name;
    int64_t follower = 0;  // the hash of its name
  };
  struct Need {
    py::object name;
    int64_t forward, backward;
  };
  struct Ratio {
    Kind kind;
    double expected, margin = kMargin, seen = -1;
  };
  struct Running {
    Ratio* ratio;
    int64_t estimate, level;
    Node node;
    int64_t taken = 0;

    void reached(int64_t high, bool finished) {
      taken = std::max(taken, high - level);
      const double found = double(taken) / estimate;
      if (found > (finished ? ratio->seen : ratio->expected)) {
        ratio->seen = found, ratio->expected = found + ratio->margin;
      }
    }
  };

  void before(const Need& need, int64_t position) {
    if (need.backward) note_node(need.name, need.backward, position);
    expect({"forward", need.name}, need.forward, measure());
  }

  void note_node(const py::object& name, int64_t need, int64_t position) {
    trailing_ = latest_need_ + (store_.saves_made != saves_ ? 0 : trailing_);
    nodes_[position] = {{"backward", name, latest_}, need + trailing_};
    latest_ = py::hash(name), latest_need_ = need, saves_ = store_.saves_made;
  }

  int64_t measure(Node node = {}) {
    auto [level, high] = counter->read();
    level += lasting, high += lasting;
    auto running = std::exchange(running_, {});
    if (running) running->reached(high, !node || node != running->node);
    if (function_) function_->reached(high, !store_.function_depth);
    if (high > highest) {
      const auto& call = function_ ? function_ : running;
      highest = high, held_then = store_.journal->held, during = py::none();
      if (call) during = py::make_tuple(call->ratio->kind.pass, call->ratio->kind.name);
    }
    if (!store_.function_depth) function_.reset();
    timeline.add(high, in_backward);
    return level;
  }

  void expect(const Kind& kind, int64_t estimate, int64_t level, Node node = {}) {
    if (!estimate) return;
    Ratio& ratio = ratio_of(kind, estimate);
    const int64_t wanted = int64_t(estimate * ratio.expected) - ceiling, before = level;
    while (level + wanted > 0 && store_.ask("free", level + wanted).cast<bool>()) {
      level = lasting + counter->read().first;
    }
    if (function_) function_->level -= before - level;
    if ((untidy_ += estimate) > kTidyEvery) {
      untidy_ = 0;
      store_.ask("tidy", wanted + ceiling);
    }
    running_ = {&ratio, estimate, level, node};
  }

  Ratio& ratio_of(const Kind& kind, int64_t estimate) {
    const uint64_t names = mix(mix(kind.pass[0], py::hash(kind.name)), kind.follower);
    auto [found, is_new] = ratios_.try_emplace(mix(names, std::bit_width(uint64_t(estimate))));
    if (is_new) {
      const auto name = kind.name.cast<std::string>();
      const bool opaque = !name.starts_with("aten.") || name.find("conv") != name.npos;
      found->second = {kind, opaque ? kUnmeasuredOpaque : kUnmeasured};
    }
    return found->second;
  }

  Store& store_;
  ska::flat_hash_map<uint64_t, Need> needs_;
  std::optional<uint64_t> asked_;
  std::unordered_map<uint64_t, Ratio> ratios_;  // its entries never move
  ska::flat_hash_map<int64_t, std::pair<Kind, int64_t>> nodes_;
  std::optional<Running> running_, function_;
  int64_t latest_ = 0, latest_need_ = 0, trailing_ = 0, saves_ = 0, untidy_ = 0;
};

}  // namespace retape
