// Keeping all the tensor memory of one device under a ceiling.
//
// Nothing is evicted until its room is wanted. On the CPU that is known exactly, since the
// allocator asks first. An accelerator's allocator cannot, so room is made before each call.
// Shapes give an estimate of what that takes. Kernels differ in their workspace, so what they
// really take is measured, and kept as a ratio to the estimate, which carries over to other sizes.
//
// Room comes first from replays that cost less than moving, then from moving what is needed latest,
// and last from any other replay.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "pager.h"
#include "store.h"

namespace retape {

// The operator, region or replay that this thread is running, for messages.
struct RunningCall {
  const char* pass = nullptr;
  py::handle name;
};
inline thread_local RunningCall running_call;

// What a limiter is told of a call that is about to run.
struct CallInfo {
  enum Kind { kOperator, kForeignOperator, kReplay, kRegion };
  struct Input {
    c10::StorageImpl* storage;
    bool written;
  };

  Kind kind;
  py::handle name;
  int64_t estimate = 0;  // of its results, on an accelerator
  c10::SmallVector<Input, 4> inputs;

  void uses(c10::StorageImpl* storage, bool written = false) {
    if (is_large(storage)) inputs.push_back({storage, written});
  }
};

class Limiter {
 public:
  const c10::Device device;
  Pager& pager;
  int64_t highest = 0;  // the most that was measured in this step
  Timeline timeline;

  Limiter(Store& store, c10::Device on)
      : device(on), pager(Pager::of(on)), store_(store), device_counter_(on) {}

  auto shortfall() const { return std::tuple(shortfall_.held, shortfall_.call, shortfall_.pass); }
  int64_t ceiling() const { return ceiling_; }
  bool moves() const { return moves_; }
  void set_ceiling(int64_t nbytes) { ceiling_ = nbytes; }
  void set_moves(bool allowed) { moves_ = allowed; }

  // `lasting` are the weights, gradients and state. On the CPU they count, though they are older
  // than the step.
  void begin_block(const std::vector<at::Tensor>& lasting, bool is_new_step) {
    if (is_new_step || pager.forecast().is_overlong()) pager.begin_step();
    // While an earlier graph lives, its bytes go on counting.
    const bool has_graph = host_counter_ && !store_.ledger->values.empty();
    if (device.is_cpu() && !has_graph) host_counter_.emplace();
    uncounted_.clear();
    has_waited_ = false;
    if (pager.has_moved()) wait_for_other_streams();
    add_lasting(lasting);
    pager.release_touched();
    while (!calls_.empty()) abandon_call();
    stuck_at_ = {};
    in_backward_ = false;
    // A whole step has shown the worst call of each kind. What only an earlier one took, as an
    // autotuner does once, is forgotten, if the allocator's statistics can show that.
    for (auto& [key, ratio] : ratios_) {
      if (ratio.seen < 0) continue;
      ratio.expected = ratio.seen;
      ratio.margin = 0;
      if (device_counter_.sums_allocations()) ratio.seen = -1;
    }
  }

  void add_lasting(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.device() != device || !is_plain(tensor)) continue;
      c10::StorageImpl* storage = storage_of(tensor);
      if (is_large(storage)) pager.track(storage, Forecast::kLasting);
      if (device.is_cpu() && !host_counter_->counts(storage->data())) {
        uncounted_.emplace(storage, tensor.storage().getWeakStorageImpl());
      }
    }
    count_lasting();
  }

  // Meet the ceiling, and begin the records of a block.
  void start_measuring() {
    shortfall_ = {};
    make_room(0);
    read(false);
    highest = 0;
    timeline = {};
  }

  void begin_backward() {
    in_backward_ = true;
    count_lasting();  // `zero_grad` may come between the passes
  }

  int64_t level() { return device.is_cpu() ? lasting_ + host_counter_->level() : measure(); }

  // Update the records, and return the bytes now.
  int64_t measure(bool after_one_operator = false) {
    const auto [level, high] = read(after_one_operator);
    note_high(high);
    return level;
  }

  // Evict until `nbytes` more fit under the ceiling. Return false if too little could go.
  bool make_room(int64_t nbytes) {
    const int64_t before = level();
    if (before + nbytes <= ceiling_) return true;
    MainStreams::Guard main(store_.streams);
    NeutralDispatch neutral;
    if (store_.open && !store_.busy) store_.poll(false);
    count_lasting();
    // A tensor that the caller still holds frees nothing when it goes, so look again.
    int64_t now = level();
    while (now + nbytes > ceiling_ && free(now + nbytes - ceiling_)) now = level();
    for (Call& call : calls_) call.level -= before - now;
    if (now + nbytes > ceiling_) note_shortfall(now + nbytes);
    return now + nbytes <= ceiling_;
  }

  bool move_out(int64_t nbytes, int64_t least_distance = 0) {
    if (!moves_) return false;
    wait_for_other_streams();
    auto counts = [&](const c10::StorageImpl& storage) {
      return !device.is_cpu() || uncounted_.count(&storage) ||
             host_counter_->counts(storage.data());
    };
    const bool moved = pager.evict(store_.listener, nbytes, least_distance, counts);
    count_lasting();
    if (moved && !is_dry_run && !has_announced_) {
      has_announced_ = true;
      store_.listener.call("moved", device);
    }
    return moved;
  }

  // The two ends of a call. Calls nest. If the first throws, `abandon_call` follows it too.
  void begin_call(const CallInfo& info) {
    const size_t place = calls_.size();
    calls_.push_back({info.kind});
    if (info.kind != CallInfo::kReplay) pager.forecast().tick();
    ++Exposure::now;
    int64_t returning = 0;  // from far memory
    for (const auto& [storage, written] : info.inputs) {
      if (storage->device() != device) continue;
      auto page = pager.track(storage);
      pager.forecast().note_use(page->track, info.kind == CallInfo::kReplay);
      page->is_written |= written;
      if (!page->pins++) returning += pager.cost_of_return(*page);
      calls_[place].pages.emplace_back(std::move(page), written);
    }
    Ratio* ratio = device.is_cpu() ? nullptr : &ratio_of(info.name, info.estimate);
    const int64_t expected = ratio ? int64_t(info.estimate * ratio->expected) : 0;
    if (ratio || returning) make_room(returning + expected);
    if (pager.has_moved()) bring_back(calls_[place].pages, expected);
    if (!ratio) return;
    Call& call = calls_[place];
    call.ratio = ratio;
    call.estimate = info.estimate;
    call.level = measure();
    call.taken = 0;
    // The writes of an ATen operator are known. Of other code, only the hook can tell.
    for (const auto& [page, written] : call.pages)
      watch_exposure(*page, call.kind != CallInfo::kOperator);
  }

  void end_call(c10::ArrayRef<c10::StorageImpl*> results) {
    if (calls_.empty()) return;
    if (calls_.back().ratio) learn(calls_.back());
    const bool is_replay = calls_.back().kind == CallInfo::kReplay;
    abandon_call();
    for (c10::StorageImpl* storage : results) {
      if (!is_large(storage) || storage->device() != device) continue;
      pager.track(storage, is_replay ? Forecast::kReplayed : Forecast::kMade);
    }
  }

  void abandon_call() {
    if (calls_.empty()) return;
    const Call call = std::move(calls_.back());
    calls_.pop_back();
    for (const auto& [page, written] : call.pages) {
      --page->pins;
      if (!call.ratio) continue;
      if (written) Pager::discard_copies(*page);
      if (call.kind == CallInfo::kOperator) watch_exposure(*page, true, /*check_first=*/false);
    }
  }

  // This much runs for each allocation on the CPU, and without the GIL.
  bool has_room_for(int64_t nbytes) const {
    if (!host_counter_) return true;  // its first block has not begun
    return lasting_ + host_counter_->level() + nbytes <= ceiling_;
  }
  bool is_time_to_trim(int64_t nbytes) {
    if (untrimmed_.fetch_add(nbytes, std::memory_order_relaxed) + nbytes < kTrimEvery) return false;
    untrimmed_ = 0;
    return true;
  }

 private:
  // The ratio to assume until one has been measured. Convolutions, and code that is not an ATen
  // operator, hold large temporaries.
  static constexpr double kUnmeasured = 2, kUnmeasuredOpaque = 4;
  // Added to a measured ratio during its first step, when a worse call may be yet to come.
  static constexpr double kMargin = 0.25;
  static constexpr int64_t kTrimEvery = 1 << 25;
  static constexpr int64_t kWindowsPerCeiling = 16;

  struct Ratio {
    double expected;  // of the bytes that a call takes to its estimate
    double margin = kMargin;
    double seen = -1;  // the highest that was measured, if any
  };
  using Pages = c10::SmallVector<std::pair<Ptr<Pager::Page>, bool>, 4>;
  struct Call {
    CallInfo::Kind kind;
    Pages pages;  // each with whether it is written
    Ratio* ratio = nullptr;
    int64_t estimate = 0;
    int64_t level = 0;  // of the device's memory when it began
    int64_t taken = 0;  // the most above that since
  };

  Reading read(bool after_one_operator) {
    if (!device.is_cpu()) return device_counter_.read(after_one_operator);
    const auto [level, high] = host_counter_->read();
    return {lasting_ + level, lasting_ + high};
  }

  void note_high(int64_t high) {
    highest = std::max(highest, high);
    timeline.add(high, in_backward_);
    for (Call& call : calls_) call.taken = std::max(call.taken, high - call.level);
  }

  // Between blocks, no tape sees a side stream start to use a storage, as to write a checkpoint.
  void wait_for_other_streams() {
    if (device.is_cpu() || std::exchange(has_waited_, true)) return;
    c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
  }

  void count_lasting() {
    if (!device.is_cpu()) return;
    int64_t total = 0;
    for (const auto& [storage, weak] : uncounted_) {
      if (!weak.expired()) total += storage->nbytes() - far_bytes(*storage);
    }
    if (total != lasting_) measure();  // the earlier highs belong with the earlier total
    lasting_ = total;
  }

  bool free(int64_t nbytes) {
    if (moves_ && replay_instead(nbytes, /*only_if_cheap=*/true)) return true;
    if (move_out(nbytes)) return true;
    return replay_instead(nbytes, /*only_if_cheap=*/false) || pager.cancel_arrivals();
  }

  // Ask the planner to drop values, unless it had none to offer and nothing has changed since.
  bool replay_instead(int64_t nbytes, bool only_if_cheap) {
    auto& stuck_at = stuck_at_[only_if_cheap];
    if (!store_.ledger->held || stuck_at == store_.ledger->fingerprint) return false;
    if (store_.listener.call<bool>("free", device, nbytes, only_if_cheap)) return true;
    stuck_at = store_.ledger->fingerprint;
    return false;
  }

  // Bring back the inputs of a call that will take `expected` bytes, and start on those to come.
  void bring_back(Pages pages, int64_t expected) {
    NeutralDispatch neutral;
    if (device.is_cpu()) measure();
    bool any = false;
    for (const auto& [page, written] : pages) any |= pager.bring_back(*page, written);
    if (any) count_lasting();
    pager.prefetch(ceiling_ / kWindowsPerCeiling, [&](int64_t nbytes, int64_t distance) {
      auto excess = [&] { return level() + expected + nbytes - ceiling_; };
      while (excess() > 0) {
        const bool has_freed = replay_instead(excess(), true) || move_out(excess(), distance);
        if (!has_freed) return excess() <= 0;
      }
      return true;
    });
  }

  void watch_exposure(Pager::Page& page, bool watched, bool check_first = true) {
    const auto storage = page.storage.lock();
    if (!storage || !moves_ || !pager.has_moved() || !pager.can_move(page, *storage)) return;
    if (check_first) pager.discard_if_exposed(page, *storage);
    Exposure::set_watched(*storage, watched);
  }

  // Measure what `call` took, as a ratio to its estimate.
  void learn(Call& call) {
    measure(call.kind != CallInfo::kRegion);
    if (!call.estimate) return;
    Ratio& ratio = *call.ratio;
    ratio.seen = std::max(ratio.seen, double(call.taken) / call.estimate);
    const bool is_first_step = ratio.margin != 0;
    ratio.expected =
        is_first_step ? ratio.seen + ratio.margin : std::max(ratio.expected, ratio.seen);
    // Without sums, a call shows its workspace only when it sets a record.
    if (!device_counter_.sums_allocations()) {
      note_high(std::min<int64_t>(call.level + ratio.seen * call.estimate, device_counter_.peak()));
    }
  }

  void note_shortfall(int64_t nbytes) {
    if (nbytes <= shortfall_.nbytes) return;
    shortfall_ = {nbytes, store_.ledger->held};
    if (running_call.pass) {
      shortfall_.call = running_call.name.cast<std::string>();
      shortfall_.pass = running_call.pass;
    } else if (const auto node = torch::autograd::get_current_node()) {
      shortfall_.call = node->name();
      shortfall_.pass = "backward";
    }
  }

  Ratio& ratio_of(py::handle name, int64_t estimate) {
    const uint64_t key = mix(py::hash(name), std::bit_width(uint64_t(estimate)));
    auto [found, is_new] = ratios_.try_emplace(key);
    if (is_new) {
      const auto text = name.cast<std::string>();
      const bool opaque = !text.starts_with("aten.") || text.find("conv") != text.npos;
      found->second = {opaque ? kUnmeasuredOpaque : kUnmeasured};
    }
    return found->second;
  }

  Store& store_;
  std::atomic<int64_t> ceiling_ = std::numeric_limits<int64_t>::max();
  bool moves_ = false, has_announced_ = false, in_backward_ = false, has_waited_ = false;
  // The fingerprints at which the planner had nothing to offer, without and with a price.
  std::array<std::optional<uint64_t>, 2> stuck_at_;
  std::vector<Call> calls_;
  // Of the worst moment at which too little could be evicted.
  struct Shortfall {
    int64_t nbytes = 0, held = 0;
    std::string call, pass;
  } shortfall_;

  std::optional<HostAllocator::Counter> host_counter_;
  // The lasting storages that are older than the counter, and their bytes that are near.
  ska::flat_hash_map<const c10::StorageImpl*, WeakStorage> uncounted_;
  std::atomic<int64_t> lasting_ = 0;
  std::atomic<int64_t> untrimmed_ = 0;  // allocated since the heap was last trimmed

  DeviceCounter device_counter_;
  std::unordered_map<uint64_t, Ratio> ratios_;  // its entries never move
};

}  // namespace retape
