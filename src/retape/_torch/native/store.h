// Which value each storage holds, and how many bytes the tape is responsible for.
//
// A storage that the tape holds is pending while the forward code holds it too. Before each
// operator the store polls for those that have been let go of, and settles them: rules have their
// say, and what is left is charged. When that exceeds the budget, the listener is asked to evict.
//
// An epoch is a stretch of recording. No recipe leads into an earlier one, or a carried
// `h.detach()` would chain up every old batch.
//
// Whoever uses a store holds the GIL and `Store::lock`. A storage is linked to at most one value.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include <limits>

#include "listener.h"
#include "meter.h"
#include "model.h"
#include "random.h"
#include "saves.h"
#include "threads.h"
#include "timeline.h"

namespace retape {

class Limiter;

// What the open block asks of the engine. `Options` in saved/store explains each.
struct Options {
  bool records = false, undoes = false, describes_saves = false, finds_consumers = false;
  Ptr<Model> model;
  int64_t records_beyond = 0;
};

// A call of a custom Function or of a compiled block that is running.
struct Region {
  struct Argument {
    at::Tensor tensor;
    Ptr<Value> value;
    bool is_suspect;      // the call may overwrite it where no operator is seen
    c10::Storage backup;  // a copy, if its contents could not be had again after that
  };

  int64_t first_id;
  bool is_declared;
  std::vector<Argument> arguments;
  const char* obstacle = nullptr;  // why it cannot run again
  // Memory that it wrote and was not seen to make. What is gone by its end was a temporary.
  std::vector<WeakStorage> foreign;

  bool takes(const c10::StorageImpl* storage) const {
    auto views_it = [&](const Argument& argument) {
      return storage_of(argument.tensor) == storage;
    };
    return std::any_of(arguments.begin(), arguments.end(), views_it);
  }
};

// The figures of the latest block, and of the backward passes since it began.
struct Stats {
  int64_t forward_ops = 0, replays = 0, replay_flops = 0, peak = 0;
  double replay_seconds = 0;
  Timeline timeline;
};

struct Store : std::enable_shared_from_this<Store> {
  Lock lock;
  Listener listener;
  const Ptr<Ledger> ledger = std::make_shared<Ledger>();
  const bool hashes_on_host;  // if not, even the CPU's checksums come from the listener
  double budget = std::numeric_limits<double>::infinity();
  std::vector<Ptr<Limiter>> limiters;
  bool has_peak = false, has_evicted = false;
  bool prefetches = false;  // a policy wants to know what backward unpacks next
  bool busy = false;        // the tape's own code is running, and is not to be recorded
  bool sharded = false;     // weights have been seen to be freed between their uses
  int64_t epoch = 0;

  // The open block.
  bool open = false;
  bool is_watching = false;  // a limit may go on watching operators until the step ends
  Options options;
  py::object own_hook;
  py::object overwritten_save;  // the first operator that wrote over a save, and its module
  bool met_other_hooks = false;
  std::optional<Region> region;
  MainStreams streams;
  GeneratorWatch generators;

  // The latest backward pass.
  int64_t backward = -1;
  bool differentiable = false;  // it builds a graph
  std::optional<int64_t> node;  // the number of the running node
  int64_t in_use = 0;           // the held bytes that it has unpacked, on top of the budget

  Stats stats;
  std::vector<Ptr<Record>> open_records;
  py::object latest_module;  // where the latest save happened

  Store(py::handle to, bool on_host) : listener(to), hashes_on_host(on_host) {}
  ~Store() { end_epoch(); }

  bool has_budget() const { return budget != std::numeric_limits<double>::infinity(); }
  bool is_limited() const { return has_peak || has_budget(); }
  double excess() const { return ledger->held - in_use - budget; }

  // Whether operators and saves belong to a backward pass that builds no graph for the tape.
  bool in_plain_backward() const { return backward_id() != -1 && !c10::GradMode::is_enabled(); }

  Ptr<Value> by_id(int64_t id) const {
    auto found = ledger->values.find(id);
    return found == ledger->values.end() ? nullptr : found->second->shared_from_this();
  }

  Ptr<Value> find(const c10::StorageImpl* storage) const {
    auto found = ledger->links.find(storage);
    return found == ledger->links.end() ? nullptr : found->second->shared_from_this();
  }

  void link(const Ptr<Value>& value, c10::StorageImpl* storage) {
    if (auto previous = find(storage)) previous->unlink();
    value->unlink();
    value->link = owner_of(storage).getWeakStorageImpl();
    ledger->links.emplace(storage, value.get());
    ledger->to_unlink.push_back(value);
    if (open) value->keep_alive = value;
    start_polling(value);
  }

  Ptr<Value> new_value(c10::StorageImpl* storage, Layout layout) {
    auto value = make_pooled<Value>(ledger, *storage, std::move(layout), epoch);
    link(value, storage);
    return value;
  }

  // Note a write to `storage`. Its saves move on to the new value, unless the old can be undone.
  Ptr<Value> value_after_write(const Ptr<Value>& old, const c10::Storage& storage, Layout layout,
                               bool undoable = false) {
    auto value = new_value(storage.unsafeGetStorageImpl(), std::move(layout));
    value->check.version = old->check.version;
    value->owner = old->owner;
    auto saves = old->saves.lock();
    if (saves && (undoable || old->is_inverted())) {
      saves->weaken_all();
      saves->frozen = true;
    } else if (saves) {
      move_saves(saves, old, value);
      hold(value, storage);
    }
    if (old->recipe) old->release();
    return value;
  }

  // Return the value that the plain `tensor` views.
  Ptr<Value> identify(const at::Tensor& tensor) {
    c10::StorageImpl* storage = storage_of(tensor);
    const int64_t version = version_of(tensor);
    auto value = find(storage);
    if (!value) {
      value = new_value(storage, Layout(tensor));
      value->owner = Owner::kCaller;
      value->check.version = version;
    } else if (value->owner != Owner::kGathered && was_written(*value, *storage, version)) {
      value = value_after_write(value, tensor.storage(), Layout(tensor));
      value->check.version = std::max(value->check.version, version);
    }
    if (!value->recipe) {
      if (!value->is_parameter() && parameter_of(tensor)) make_parameter(value);
    } else if (!value->is_read() && !value->is_saved() && parameter_of(tensor)) {
      make_parameter(value);  // made in this block, as FSDP's may be
    } else if (value->epoch != epoch && !value->is_inverted()) {
      value->make_root();
      if (!value->is_parameter()) value->owner = Owner::kCaller;
      if (value->is_read() || value->is_saved()) depend_on(value, tensor);
    }
    return value;
  }

  void make_parameter(const Ptr<Value>& value, Owner kind = Owner::kParameter) {
    value->make_root();
    value->owner = kind;
    if (value->storage) value->share();
  }

  // Keep `storage` alive, and settle it once the forward code lets go.
  void hold(const Ptr<Value>& value, const c10::Storage& storage) {
    const bool was_pending = value->is_pending();
    if (value->storage.impl != storage.unsafeGetStorageImpl()) {
      const bool may_be_shared = value->owner == Owner::kCaller;  // with another tape
      value->storage = may_be_shared ? StorageRef::through_python(storage) : StorageRef(storage);
    }
    if (value->is_parameter()) return;
    value->share();
    if (!was_pending) settle_at_end(value);
    start_polling(value);
  }

  void settle_at_end(const Ptr<Value>& value) { unsettled_.push_back(value); }

  // Make `root` available to recipes.
  void depend_on(const Ptr<Value>& root, const at::Tensor& tensor) {
    if (!root->storage && !root->check.swapped) hold(root, tensor.storage());
    if (!root->check.counter && !tensor.is_inference() && root->owner != Owner::kGathered) {
      root->check.counter = tensor.unsafeGetTensorImpl()->version_counter();
    }
    if (!root->is_parameter()) return;
    if (!root->check.parameter) root->check.parameter = parameter_of(tensor);
    if (weights_read_.size() == kMostWeights) weights_read_.pop_front();
    weights_read_.push_back(root);
  }

  py::object checksum(const StorageRef& storage) {
    if (is_dry_run) return py::int_(0);
    if (!hashes_on_host || !storage.impl->device().is_cpu()) {
      return listener.call("device_checksum", storage.storage());
    }
    return py::int_(hash_memory(storage.impl->data(), storage.nbytes()));
  }

  // A workspace has undefined gaps, so its replay is verified by the first result of the same call.
  // If that is gone, the workspace becomes a root.
  void prepare_workspace(Value& workspace) {
    py::object& expected = workspace.check.sibling_checksum;
    if (expected || !workspace.recipe) return;
    if (const auto first = workspace.recipe->made[0].lock()) {
      const StorageRef storage = first->check.checksum ? StorageRef() : first->live_storage();
      expected = storage ? checksum(storage) : first->check.checksum;
    }
    if (!expected) workspace.make_root();
  }

  // Let go of the data of `value`, if it has a recipe or a packed form.
  void drop(const Ptr<Value>& value) {
    if (!value->storage || !(value->recipe || value->packed)) return;
    if (!value->packed) {
      const bool saved = value->is_saved();
      const bool inverted = value->is_inverted();
      if (value->is_workspace()) {
        prepare_workspace(*value);
        if (!value->recipe) return value->charge();
      } else if (!value->check.checksum && (saved || inverted)) {
        value->check.checksum = checksum(value->storage);
      }
      auto will_run = [](auto& reader) { return reader->inverse || reader->due; };
      if (!inverted && (saved || value->any_reader(will_run))) schedule(value);
    }
    has_evicted |= value->is_charged();
    value->release();
  }

  // Mark the recipes that have to run to bring `value` back.
  void schedule(const Ptr<Value>& value) {
    c10::SmallVector<Recipe*, 16> stack{value->recipe.get()};
    while (!stack.empty()) {
      Recipe* recipe = stack.pop_back_val();
      if (std::exchange(recipe->due, true)) continue;
      for (const auto& parent : recipe->parents) {
        const bool is_dropped = !parent->storage && !parent->packed && parent->recipe;
        if (is_dropped && !parent->is_inverted()) stack.push_back(parent->recipe.get());
      }
    }
    value->mark_changed();
  }

  // Apply the rules to a pending value, and charge it if it stays; see roots.h. With
  // `is_last_chance`, the forward code still holds the storage, but the block is ending.
  void settle(const Ptr<Value>& value, bool is_last_chance);

  // Settle what only the tape still holds. Most tensors are let go of soon, so the young values are
  // all looked at. Of the old ones only a few are, which bounds the work for each call.
  void poll(bool everything) {
    // Settling may call Python, which may add to these lists or raise.
    const size_t sampled = everything ? old_.size() : std::min(old_.size(), kOldPerPoll);
    for (size_t i = 0; i < sampled && !old_.empty(); ++i) {
      auto value = old_.front().lock();
      if (stays_polled(value)) old_.push_back(value);
      old_.pop_front();
    }
    size_t kept = 0;
    for (size_t i = 0; i < young_.size(); ++i) {
      if (stays_polled(young_[i].lock())) young_[kept++].swap(young_[i]);
    }
    young_.resize(kept);
    if (young_.size() > kYoung) {
      std::move(young_.begin(), young_.end() - kYoung, std::back_inserter(old_));
      young_.erase(young_.begin(), young_.end() - kYoung);
    }
  }

  void enforce_budget() {
    if (excess() <= 0) return;
    MainStreams::Guard main(streams);
    listener.call("enforce_budget");
  }

  void make_room() {
    if (excess() <= 0) return;
    MainStreams::Guard main(streams);
    listener.call("make_room");
  }

  // Stop waiting. Only tensors from outside that no rule claims are left to their owners.
  void settle_all() {
    poll(false);
    while (!unsettled_.empty()) {
      for (const auto& weak : std::exchange(unsettled_, {})) {
        auto value = weak.lock();
        if (!value) continue;
        if (auto saves = value->saves.lock()) saves->weaken_all();
        if (!value->is_pending()) continue;
        const bool used = value->storage.is_used();
        if (!used) value->unlink();
        settle(value, used);
      }
    }
    poll(false);
    enforce_budget();
  }

  // Forget the recipes that only live tensors kept, and the storages that are not held.
  void end_epoch() {
    ++epoch;
    weights_read_.clear();
    for (const auto& weak : std::exchange(ledger->to_unlink, {})) {
      auto value = weak.lock();
      if (!value) continue;
      value->keep_alive.reset();
      if (!value->storage) value->unlink();
    }
  }

  // Return the pack hook that autograd would call now, unless that is the tape's.
  py::object other_hook() const {
    const auto& stack = at::SavedTensorDefaultHooks::get_tls_state().stack;
    py::handle top = Py_None;
    if (!stack.empty()) {
      const c10::SafePyObject& pack_hook = stack.top().first;
      top = pack_hook.ptr(&pack_hook.pyinterpreter());
    }
    return top.is(own_hook) ? py::object() : py::reinterpret_borrow<py::object>(top);
  }

  // The bookkeeping that comes before each operator or region of a forward pass.
  void before_call() {
    if (node && backward_id() == -1) enter_node(std::nullopt);
    poll(false);
    enforce_budget();
    options.records |= options.records_beyond && ledger->held > options.records_beyond;
    sample(ledger->held, false);
    ++stats.forward_ops;
    const py::object hook = region ? py::object() : other_hook();
    if (hook) {
      met_other_hooks = true;
      listener.call("other_hooks", hook, /*delegates=*/false);
    }
    notice_freed_weights();
  }

  void enter_node(std::optional<int64_t> position) {
    node = position;
    in_use = 0;
    for (const auto& weak : values_in_use_) {
      if (auto value = weak.lock()) {
        value->in_use = false;
        value->mark_changed();
      }
    }
    values_in_use_.clear();
  }

  // Count `value` as the running node's, and no longer toward the budget.
  void mark_in_use(const Ptr<Value>& value) {
    if (!value->is_charged() || std::exchange(value->in_use, true)) return;
    in_use += value->nbytes;
    values_in_use_.push_back(value);
    value->mark_changed();
  }

  Ptr<Record> open_record(const Ptr<Value>& value, py::object module) {
    auto record = value->label.record = make_pooled<Record>();
    record->module = std::move(module);
    record->producer = value->label.producer;
    record->value = value;
    open_records.push_back(record);
    return record;
  }

  // Put a value in the report that is held although autograd did not save it.
  void list_unsaved(const Ptr<Value>& value, const char* reason, const Value& named_as) {
    if (value->label.record) return;
    auto record = open_record(value, latest_module);
    record->reason = py::str(reason);
    const auto& names = named_as.label.names;
    if (!names || names->entries.empty()) return;
    const py::tuple newest = names->entries[names->entries.size() - 1];
    record->views.emplace_back(names, Layout::from(newest[0]));
  }

  void sample(int64_t held, bool in_backward) {
    stats.peak = std::max(stats.peak, held);
    stats.timeline.add(held, in_backward);
  }

  void begin_block() {
    for (const auto& record : std::exchange(open_records, {})) record->closed = true;
    latest_module = py::object();
    overwritten_save = py::object();
    met_other_hooks = false;
    if (backward_id() != -1) backward = -1;  // a forward pass inside a backward hook
    region.reset();
    streams.clear();
    generators.begin_block();
    stats = {};
    ledger->first_id = ledger->next_id;
    ledger->fingerprint = ledger->held;
  }

 private:
  static constexpr size_t kYoung = 12, kOldPerPoll = 2, kMostWeights = 4096;

  static bool was_written(const Value& value, const c10::StorageImpl& storage, int64_t version) {
    if (value.check.counter) return value.is_stale();
    // `numpy()` marks a storage as not resizable, and may then write at any time.
    return version > value.check.version || (value.recipe && !storage.resizable());
  }

  static void move_saves(const Ptr<Saves>& saves, const Ptr<Value>& from, const Ptr<Value>& to) {
    from->saves.reset();
    from->check.checksum = py::object();
    to->saves = saves;
    to->rule = std::exchange(from->rule, {.anchor = from->rule.anchor});
    to->rule.anchor = Anchor::kNone;
    to->label.record = from->label.record;
    if (to->label.record) to->label.record->value = to;
    from->mark_changed();
    ++saves->writes;
    saves->value = to;
  }

  void start_polling(const Ptr<Value>& value) {
    if (!std::exchange(value->polled, true)) young_.push_back(value);
  }

  // Settle `value` if its time has come. Return whether it has to be polled again.
  bool stays_polled(const Ptr<Value>& value) {
    if (!value || value->is_parameter()) return false;
    if (!value->is_pending()) {
      if (value->link && value->link->expired()) value->unlink();
      value->polled = bool(value->keep_alive);
      return value->polled;
    }
    auto saves = value->saves.lock();
    if (saves) saves->weaken_unused();
    if (value->storage.is_used()) return true;
    value->unlink();
    settle(value, false);
    value->polled = value->is_pending();
    return value->polled;
  }

  // When a unit's weights are freed, no later recipe may lead back into that unit. FSDP empties
  // their storages, and offloading code replaces the `.data` of frozen ones. Units nest, so the
  // weights that were read last are freed first.
  void notice_freed_weights() {
    while (!weights_read_.empty()) {
      const auto value = weights_read_.back().lock();
      if (value && value->storage && value->nbytes) {
        const bool swapped = is_swapped_out(*value);
        if (value->storage.nbytes() && !swapped) return;
        value->owner = Owner::kGathered;
        sharded = true;
        ++epoch;
        value->check.swapped = swapped;
        if (swapped) value->release();
      }
      weights_read_.pop_back();
    }
  }

  static bool is_swapped_out(const Value& value) {
    if (!value.check.parameter) return false;
    const at::Tensor& parameter = unwrap(value.check.parameter);
    if (parameter.requires_grad() || storage_of(parameter) == value.storage.impl) return false;
    return !parameter.numel() || parameter.device() != value.device;
  }

  std::vector<Weak<Value>> young_;      // the newest values to poll
  std::deque<Weak<Value>> old_;         // the others, next to be polled first
  std::vector<Weak<Value>> unsettled_;  // to be settled when the block ends, at the latest
  std::vector<Weak<Value>> values_in_use_;
  std::deque<Weak<Value>> weights_read_;  // the parameters that recipes have read, newest last
};

// A scope for the tape's own tensor code: unrecorded, and free of the caller's autocast or vmap.
class Working {
 public:
  explicit Working(Store& store) : busy_(store.busy, true) {}

 private:
  ScopedValue<bool> busy_;
  NeutralDispatch neutral_;
};

}  // namespace retape
