// Which value each storage holds, and how many bytes the tape is responsible for.
// The twin of saved/runtime/engine/store.py, which has the reasons.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include <deque>
#include <limits>
#include <mutex>
#include <thread>

#include "entries.h"
#include "timeline.h"

namespace retape {

// It is above autograd, has no other use in torch, and costs nothing while it is off.
constexpr DispatchKey kKey = DispatchKey::DeferredInit;

inline int64_t backward_id() {
  return torch::autograd::get_current_graph_task_id();
}

inline const py::object& device_name(c10::Device device) {
  static auto& names = *new std::unordered_map<c10::DeviceType, py::object>;
  py::object& name = names[device.type()];
  if (!name) name = py::str(c10::DeviceTypeName(device.type(), /*lower_case=*/true));
  return name;
}

// A row of numbers is in no cycle. Left to the collector, it would slow every later collection.
inline py::object untracked(py::object row) {
  PyObject_GC_UnTrack(row.ptr());
  return row;
}

// A reentrant lock for code that holds the GIL. Only waiting for it lets the GIL go.
class Lock {
 public:
  void lock() {
    const auto self = std::this_thread::get_id();
    if (owner_ != self) {
      if (!mutex_.try_lock()) {
        py::gil_scoped_release unlocked;
        mutex_.lock();
      }
      owner_ = self;
    }
    ++depth_;
  }

  void unlock() {
    if (--depth_) return;
    owner_ = {};
    mutex_.unlock();
  }

 private:
  std::mutex mutex_;
  std::thread::id owner_;
  int depth_ = 0;
};

struct Store {
  static constexpr size_t kYoung = 12, kOldPerPoll = 2, kWeights = 4096;

  // Set by Python.
  Lock lock;
  py::object weak_owner;
  py::object mode = py::none(), own_hook = py::none();
  std::shared_ptr<class Dial> dial;
  py::dict module_names;
  std::string host;
  double limit = std::numeric_limits<double>::infinity();
  bool busy = false, open = false, records = false, detailed = false, undoes = false;
  bool notifies = false, prefetches = false, sharded = false, met_foreign = false;

  Ptr<Journal> journal = std::make_shared<Journal>();
  int64_t epoch = 0, backward = -1, in_use = 0, saves_made = 0, function_depth = 0;
  bool differentiable = false;
  std::optional<int64_t> node;
  std::vector<Weak<Value>> young, recent, lent;
  std::deque<Weak<Value>> old, weights;
  std::vector<Weak<Handle>> latest;
  std::vector<std::pair<Ptr<Handle>, py::object>> unbound;
  bool in_operator = false;

  // For the report.
  std::vector<Ptr<Record>> open_records;
  py::object module = py::none();
  int64_t forward_ops = 0, replays = 0, replay_flops = 0, peak = 0;
  double replay_seconds = 0;
  Timeline timeline;

  Store(py::handle owner, std::string hashed)
      : weak_owner(py::weakref(owner)), host(std::move(hashed)) {}

  ~Store() { end_epoch(); }

  template <class... Arguments>
  py::object ask(const char* what, Arguments&&... arguments) {
    return weak_owner().attr(what)(std::forward<Arguments>(arguments)...);
  }

  double excess() const { return journal->held - in_use - limit; }

  // Whether operators and saves belong to a backward pass that builds no graph for the tape.
  bool is_quiet() const {
    const int64_t pass = backward_id();
    return pass != -1 && !(c10::GradMode::is_enabled() && (pass != backward || differentiable));
  }

  // Identity.

  Ptr<Value> find(const c10::StorageImpl* storage) const {
    auto found = journal->links.find(storage);
    return found == journal->links.end() ? nullptr : found->second->shared_from_this();
  }

  void link(const Ptr<Value>& value, c10::StorageImpl* storage) {
    if (auto previous = find(storage)) previous->unlink();
    value->unlink();
    value->link.emplace(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    journal->links.emplace(storage, value.get());
    journal->loose.push_back(value);
    if (open) value->owned = value;
    observe(value);
  }

  Ptr<Value> begin(c10::StorageImpl* storage, Layout layout) {
    auto value = make<Value>(journal, *storage, std::move(layout), epoch);
    link(value, storage);
    return value;
  }

  Ptr<Value> succeed(const Ptr<Value>& old, const c10::Storage& storage, Layout layout) {
    auto value = begin(storage.unsafeGetStorageImpl(), std::move(layout));
    value->version = old->version, value->outside = old->outside, value->parameter = old->parameter;
    if (auto saves = old->saves.lock()) {
      if (old->is_inverted()) {
        saves->weaken(true), saves->frozen = true;
      } else {
        old->saves.reset(), old->checksum = py::none();
        saves->value = value, value->saves = saves, ++saves->writes;
        value->policy = std::exchange(old->policy, py::none());
        value->fixed = std::exchange(old->fixed, false);
        if (old->record) value->record = old->record, old->record->value = value;
        hold(value, storage);
        old->touch();
      }
    }
    auto needs_it_held = [](auto& reader) { return !reader->is_latent; };
    const bool shared = old->storage.impl == storage.unsafeGetStorageImpl();
    if (old->recipe || (old->latent && shared && !old->any_reader(needs_it_held))) old->release();
    return value;
  }

  Ptr<Value> identify(const at::Tensor& tensor) {
    c10::StorageImpl* storage = storage_of(tensor);
    const int64_t current = version_of(tensor);
    auto value = find(storage);
    if (!value) {
      value = begin(storage, Layout(tensor));
      value->outside = true, value->version = current;
    } else if (!value->gathered) {
      const bool exported = (value->recipe || value->latent) && !storage->resizable();
      if (value->watch ? value->is_stale() : current > value->version || exported) {
        value = succeed(value, tensor.storage(), Layout(tensor));
        value->version = std::max(value->version, current);
      }
    }
    if (!value->recipe && !value->latent) {
      if (!value->parameter && parameter_of(tensor)) value->parameter = true, value->uncharge();
    } else if (!value->is_read() && !value->is_saved() && parameter_of(tensor)) {
      value->sever(), value->parameter = true;
    } else if (value->epoch != epoch && !value->is_inverted()) {
      value->sever(), value->outside = true;
      if (value->is_read() || value->is_saved()) depend_on(value, tensor);
    }
    return value;
  }

  // Holding.

  void observe(const Ptr<Value>& value) {
    if (!std::exchange(value->watched, true)) young.push_back(value);
  }

  void hold(const Ptr<Value>& value, const c10::Storage& storage) {
    if (value->storage.impl != storage.unsafeGetStorageImpl()) {
      const bool anyones = value->outside && !value->parameter;
      value->storage = anyones ? Held::through_python(storage) : Held(storage);
    }
    if (value->parameter) return;
    if (!std::exchange(value->pending, true)) recent.push_back(value);
    value->uncharge();
    observe(value);
  }

  void depend_on(const Ptr<Value>& root, const at::Tensor& tensor) {
    if (!root->storage && !root->swapped) hold(root, tensor.storage());
    if (!root->watch && !tensor.is_inference() && !root->gathered) {
      root->watch = tensor.unsafeGetTensorImpl()->version_counter();
    }
    if (root->parameter) {
      if (!root->owner) root->owner = parameter_of(tensor);
      if (weights.size() == kWeights) weights.pop_front();
      weights.push_back(root);
    }
  }

  py::object checksum(const Held& storage) {
    if (device_name(storage.impl->device()).cast<std::string_view>() != host) {
      return ask("device_checksum", storage.object());
    }
    return py::int_(hash_memory(storage.impl->data(), storage.nbytes()));
  }

  void drop(const Ptr<Value>& value) {
    if (!value->storage || !(value->recipe || value->is_packed())) return;
    if (!value->is_packed()) {
      const bool saved = value->is_saved();
      if (value->checksum.is_none() && (saved || value->recipe->inverse)) {
        value->checksum = checksum(value->storage);
      }
      auto relies = [](auto& reader) { return reader->inverse || reader->due; };
      if (!value->recipe->inverse && (saved || value->any_reader(relies))) schedule(value);
    }
    value->release();
  }

  void schedule(const Ptr<Value>& value) {
    c10::SmallVector<Recipe*, 16> stack{value->recipe.get()};
    while (!stack.empty()) {
      Recipe* recipe = stack.pop_back_val();
      if (std::exchange(recipe->due, true)) continue;
      for (const auto& parent : recipe->parents) {
        if (!parent->storage && !parent->is_packed() && parent->recipe && !parent->is_inverted()) {
          stack.push_back(parent->recipe.get());
        }
      }
    }
    value->touch();
  }

  static bool is_evictable(const Value& value) {
    return value.charged && !value.pins && !value.in_use && !value.fixed;
  }

  // Noticing that the forward code has let go.

  void settle(const Ptr<Value>& value, bool final) {
    if (!value->storage.impl->resizable() && !value->is_inverted()) {
      if (value->recipe || value->latent) value->cause = py::str("numpy()");
      value->sever(), value->mask = false, value->opaque = true;
    }
    auto saves = value->saves.lock();
    const bool simple = value->policy.is_none() && value->lineage.is_none() &&
                        (saves ? saves->unresolved.is_none() : !value->is_read());
    if (!simple) {
      ask("settle", value, final);
    } else if (!(final && value->outside)) {
      saves ? value->charge() : value->release();
    }
  }

  bool stays_watched(const Ptr<Value>& value) {
    if (!value || value->parameter) return false;
    if (!value->pending || !value->storage) {
      if (value->link && value->link->expired()) value->unlink();
      return value->watched = bool(value->owned);
    }
    auto saves = value->saves.lock();
    if (saves && !saves->originals.empty()) saves->weaken(false);
    if (value->storage.is_used()) return true;
    if (saves && open && detailed && !saves->unresolved.is_none() &&
        saves->position == int64_t(at::sequence_number::peek())) {
      return true;  // its node is still being built
    }
    value->unlink();
    settle(value, false);
    return value->watched = value->pending;
  }

  void sweep(bool everything) {
    // Settling may call Python, which may add to these lists or raise.
    for (size_t n = everything ? old.size() : std::min(old.size(), kOldPerPoll); n && old.size();
         --n) {
      auto value = old.front().lock();
      if (stays_watched(value)) old.push_back(std::move(old.front()));
      old.pop_front();
    }
    size_t kept = 0;
    for (size_t i = 0; i < young.size(); ++i) {
      if (stays_watched(young[i].lock())) young[kept++].swap(young[i]);
    }
    young.resize(kept);
    if (young.size() > kYoung) {
      std::move(young.begin(), young.end() - kYoung, std::back_inserter(old));
      young.erase(young.begin(), young.end() - kYoung);
    }
  }

  void poll(bool everything) {
    sweep(everything);
    if (excess() > 0) ask("enforce");
  }

  void settle_all() {
    sweep(false);
    while (!recent.empty()) {
      for (const auto& weak : std::exchange(recent, {})) {
        auto value = weak.lock();
        if (!value) continue;
        if (auto saves = value->saves.lock()) saves->weaken(true);
        if (value->pending && value->storage && !value->parameter) {
          const bool used = value->storage.is_used();
          if (!used) value->unlink();
          settle(value, used);
        }
      }
    }
    poll(false);
  }

  void end_epoch() {
    ++epoch;
    weights.clear();
    for (const auto& weak : std::exchange(journal->loose, {})) {
      if (auto value = weak.lock()) value->storage ? value->owned.reset() : value->unlink();
    }
  }

  void check_weights() {
    while (!weights.empty()) {
      if (auto value = weights.back().lock(); value && value->storage && value->nbytes) {
        const bool swapped =
            value->owner && !unwrap(value->owner).requires_grad() &&
            storage_of(unwrap(value->owner)) != value->storage.impl &&
            (!unwrap(value->owner).numel() || unwrap(value->owner).device() != value->device);
        if (value->storage.nbytes() && !swapped) return;
        value->gathered = sharded = true, ++epoch;
        if (swapped) value->swapped = true, value->release();
      }
      weights.pop_back();
    }
  }

  py::object foreign_hook() const {
    const auto& stack = at::SavedTensorDefaultHooks::get_tls_state().stack;
    py::handle top =
        stack.empty() ? Py_None : stack.top().first.ptr(&stack.top().first.pyinterpreter());
    return top.is(own_hook) ? py::object() : py::reinterpret_borrow<py::object>(top);
  }

  void tick() {
    latest.clear();
    if (node && backward_id() == -1) enter_node(std::nullopt);
    poll(false);
    sample(journal->held, false);
    ++forward_ops;
    if (!function_depth) {
      if (py::object hook = foreign_hook()) met_foreign = true, ask("meet", hook, false);
    }
    check_weights();
  }

  void enter_node(std::optional<int64_t> position) {
    node = position, in_use = 0;
    for (const auto& weak : lent) {
      if (auto value = weak.lock()) value->in_use = false, value->touch();
    }
    lent.clear();
  }

  // What the planner and the report are told.

  py::tuple news() {
    auto changed = std::exchange(journal->changed, {});
    for (Value* value : changed) value->changed_at = -1;
    std::sort(changed.begin(), changed.end(), [](auto* a, auto* b) { return a->id < b->id; });
    // Making Python objects may run the collector, and that may free values.
    std::vector<Ptr<Value>> values;
    for (Value* value : changed) values.push_back(value->shared_from_this());
    py::dict ops, buffers;
    for (const auto& value : values) {
      Recipe* recipe = value->recipe.get();
      if (!recipe && !value->charged && !value->told) continue;
      if (recipe && !std::exchange(recipe->told, true)) {
        c10::SmallVector<int64_t, 4> inputs;
        for (const auto& parent : recipe->parents) inputs.push_back(parent->id);
        ops[py::int_(recipe->id)] =
            untracked(row(python->op, recipe->name, as_tuple(inputs), recipe->flops, recipe->read,
                          recipe->written, device_name(value->device),
                          c10::elementSize(value->layout->dtype), recipe->depth, recipe->inverse));
      }
      auto saves = value->saves.lock();
      value->told = true;
      buffers[py::int_(value->id)] = untracked(
          row(python->buffer, value->nbytes, recipe ? recipe->id : -1, device_name(value->device),
              saves ? saves->position : -1, bool(value->storage), is_evictable(*value),
              value->is_packed(), recipe && recipe->due, value->mask, value->readers.size(),
              value->restored));
    }
    return py::make_tuple(ops, buffers, as_tuple(std::exchange(journal->gone, {})));
  }

  Ptr<Record> open_record(const Ptr<Value>& value, py::object where) {
    auto record = value->record = make<Record>();
    record->module = std::move(where), record->producer = value->producer, record->value = value;
    open_records.push_back(record);
    return record;
  }

  Ptr<Entries> entries(bool close) {
    auto found = std::make_shared<Entries>();
    found->reserve(open_records.size());
    for (const auto& record : open_records) {
      found->emplace_back(record);
      record->closed |= close;
    }
    if (close) open_records.clear();
    return found;
  }

  void sample(int64_t held, bool in_backward) {
    peak = std::max(peak, held);
    timeline.add(held, in_backward);
  }

  void begin_block() {
    for (const auto& record : std::exchange(open_records, {})) record->closed = true;
    module = py::none(), met_foreign = false;
    forward_ops = replays = replay_flops = peak = 0, replay_seconds = 0, timeline = {};
    journal->first_id = journal->next_id, journal->fingerprint = journal->held;
  }
};

using Locked = std::lock_guard<Lock>;

}  // namespace retape
