// Bringing a value back: from its packed form, or by running recipes, in a loop and within limits.
//
// What a replay makes on its way is kept if backward will come back for it, and dropped otherwise.
// Each value that was checksummed when it left is compared before anything reads it.
#pragma once

#include <queue>

#include "calls.h"
#include "limits.h"

namespace retape {

// Whether a recipe that is yet to run reads `value`.
inline bool is_awaited(Value& value, const Recipe* besides = nullptr) {
  return value.any_reader([&](auto& reader) {
    if (reader.get() == besides || !(reader->due || reader->inverse)) return false;
    const auto results = reader->results();
    return std::any_of(results.begin(), results.end(), [](auto& made) { return !made->storage; });
  });
}

// Whether the newer states that `value` was undone from are needed for nothing else.
inline bool outlives_newer_states(Value* value) {
  constexpr int kLongestSearch = 64;
  for (int i = 0; i < kLongestSearch; ++i) {
    if (!value->recipe) return true;
    const auto& parents = value->recipe->parents;
    auto in_chain = [&](auto& parent) { return parent->inverse.chain == value->inverse.chain; };
    if (std::count_if(parents.begin(), parents.end(), in_chain) != 1) return false;
    value = std::find_if(parents.begin(), parents.end(), in_chain)->get();
    if (value->is_saved() || value->live_readers().size() > 1) return false;
  }
  return false;
}

// Make `value` the place that its chain continues from, and drop what is behind it.
inline void advance_chain(Store& store, const Ptr<Value>& value) {
  if (outlives_newer_states(value.get())) value->make_root();
  Chain& chain = *value->inverse.chain;
  chain.recent.push_back(value->id);
  while (chain.recent.size() > chain.capacity) {
    auto stale = store.by_id(chain.recent.front());
    chain.recent.pop_front();
    if (stale && stale != value && stale->recipe && !stale->pins) store.drop(stale);
  }
}

// Run `body`, which makes about `nbytes` from `inputs` for the tape's own sake, within the limit.
template <class Body>
Storages run_limited(Store& store, c10::Device device, py::handle name, int64_t nbytes,
                     const Storages& inputs, Body body, const c10::StorageImpl* written = nullptr) {
  ScopedValue<RunningCall> running(running_call, {"replay", name});
  CallInfo info{CallInfo::kReplay, name, nbytes};
  for (const auto& input : inputs) {
    info.uses(input.unsafeGetStorageImpl(), input.unsafeGetStorageImpl() == written);
  }
  Storages outputs;
  auto run = [&] {
    ScopedValue<int> allocator_may_evict(locks_held, 0);
    outputs = body();
    Results results;
    for (const auto& output : outputs) results.push_back(output.unsafeGetStorageImpl());
    return results;
  };
  run_within_limit(store, device, info, run, [&] { return !written; });
  return outputs;
}

// Return a copy of `storage`, which holds `value`.
inline c10::Storage copy_limited(Store& store, Value& value, const c10::Storage& storage) {
  static const py::handle name = py::str("aten.clone").release();
  ScopedValue<int> pinned(value.pins, value.pins + 1);
  auto copy = [&] { return Storages{copy_of(storage)}; };
  return run_limited(store, value.device, name, value.nbytes, {storage}, copy)[0];
}

class Replay {
 public:
  Replay(Store& store, Ptr<Value> target) : store_(store), target_(std::move(target)) {}

  StorageRef run() {
    try {
      for (const auto& recipe : plan()) step(recipe);
      StorageRef result = input(target_);
      clean_up();
      return result;
    } catch (...) {
      py::error_scope pending;
      clean_up();
      throw;
    }
  }

 private:
  // What this replay knows of one value.
  struct Use {
    Ptr<Value> value;
    int pins = 0;         // its share of `Value::pins`
    bool fresh = false;   // this replay brought it back
    StorageRef borrowed;  // the forward code still holds it, and the tape does not
  };
  struct Task {
    Ptr<Recipe> recipe;
    int missing_inputs = 0;
    c10::SmallVector<int64_t, 2> readers;  // the tasks that wait for it
  };

  Use& use(const Ptr<Value>& value) {
    Use& found = uses_[value->id];
    if (!found.value) found.value = value;
    return found;
  }

  // Pin all inputs, and order the missing recipes as the forward pass did where possible. That
  // order needs no more memory at once than the forward pass needed.
  std::vector<Ptr<Recipe>> plan() {
    std::unordered_map<int64_t, Task> tasks;
    std::vector<std::pair<Ptr<Value>, int64_t>> stack{{target_, -1}};
    while (!stack.empty()) {
      auto [value, reader] = std::move(stack.back());
      stack.pop_back();
      ++use(value).pins;
      if (!value->pins++ && value->is_charged()) value->mark_changed();
      if (value->storage || value->packed) continue;
      use(value).borrowed = value->live_storage();
      if (use(value).borrowed) continue;
      if (!value->recipe) store_.listener.call("refuse", "missing", value);
      auto [task, is_new] = tasks.try_emplace(value->recipe->id, Task{value->recipe});
      if (is_new) {
        for (const auto& parent : value->recipe->parents) stack.emplace_back(parent, task->first);
      }
      if (reader == -1) continue;
      ++tasks[reader].missing_inputs;
      task->second.readers.push_back(reader);
    }
    std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> ready;
    for (const auto& [id, task] : tasks) {
      if (!task.missing_inputs) ready.push(id);
    }
    std::vector<Ptr<Recipe>> order;
    while (!ready.empty()) {
      const Task& task = tasks[ready.top()];
      ready.pop();
      order.push_back(task.recipe);
      for (int64_t reader : task.readers) {
        if (!--tasks[reader].missing_inputs) ready.push(reader);
      }
    }
    TORCH_INTERNAL_ASSERT(order.size() == tasks.size(), "recipes form a cycle");
    return order;
  }

  void step(const Ptr<Recipe>& recipe) {
    meet_budget(*recipe);
    const auto results = recipe->results();
    const c10::Device device = results.empty() ? at::kCPU : results[0]->device;
    Storages inputs;
    const c10::StorageImpl* written = nullptr;
    bool drifts = !recipe->exact;
    for (const auto& parent : recipe->parents) {
      const bool is_scratch = parent.get() == recipe->overwrites;
      inputs.push_back(is_scratch ? scratch(parent, *recipe) : input(parent).storage());
      if (is_scratch) written = inputs.back().unsafeGetStorageImpl();
      drifts |= parent->inverse.drifts;
    }
    auto run = [&] { return recipe->computation->run(*recipe, inputs); };
    const int64_t nbytes = written ? 0 : recipe->bytes_written;
    const Storages outputs =
        run_limited(store_, device, recipe->name, nbytes, inputs, run, written);
    inputs.clear();
    recipe->due = false;
    ++store_.stats.replays;
    store_.stats.replay_flops += recipe->flops;
    for (const auto& value : recipe->results()) {
      if (value->storage || !(value->pins || is_wanted(*value))) continue;
      const bool is_returned = size_t(value->output) < outputs.size() && outputs[value->output];
      if (!is_returned) store_.listener.call("refuse", "different", value);
      value->inverse.drifts = drifts;
      if (value->is_workspace())
        verify(value, StorageRef(outputs[0]), value->check.sibling_checksum);
      const py::object expected = value->is_workspace() ? py::object() : value->check.checksum;
      admit(value, StorageRef(outputs[value->output]), expected);
      if (!value->pins) retire(value);
    }
    for (const auto& parent : recipe->parents) {
      --use(parent).pins;
      if (!--parent->pins) retire(parent);
    }
  }

  // Return the data of `value` in a storage that `recipe` may overwrite.
  c10::Storage scratch(const Ptr<Value>& value, const Recipe& recipe) {
    c10::Storage storage = input(value).storage();
    if (use(value).fresh && value->pins == 1 && !is_wanted(*value, &recipe)) {
      value->release();
    } else {
      storage = copy_limited(store_, *value, storage);
    }
    return storage;
  }

  // Meet the budget, but for the inputs of the recipe that is about to run.
  void meet_budget(const Recipe& recipe) {
    if (store_.excess() <= 0) return;
    int64_t inputs = 0;
    for (const auto& parent : recipe.parents) {
      if (use(parent).fresh && parent->pins == 1) inputs += parent->nbytes;
    }
    ScopedValue<int64_t> counted_as_in_use(store_.in_use, store_.in_use + inputs);
    store_.make_room();
  }

  StorageRef input(const Ptr<Value>& value) {
    if (!value->storage && value->packed && !use(value).borrowed) {
      static const py::handle name = py::str("aten.unpack").release();
      auto unpack = [&] {
        return Storages{store_.listener.call<c10::Storage>("unpack_value", value)};
      };
      const Storages unpacked = run_limited(store_, value->device, name, value->nbytes, {}, unpack);
      admit(value, StorageRef(unpacked[0]), value->check.checksum);
    }
    StorageRef storage = value->storage ? value->storage : use(value).borrowed;
    if (storage.nbytes() < value->nbytes) store_.listener.call("refuse", "resized", value);
    if (!value->restored && value->is_stale()) store_.listener.call("refuse", "modified", value);
    return storage;
  }

  // Unless both checksums are equal integers, the listener decides. It may do so later.
  void verify(const Ptr<Value>& value, const StorageRef& storage, py::object expected) {
    if (!expected) return;
    const py::object found = store_.checksum(storage);
    const bool matches = PyLong_Check(found.ptr()) && found.equal(expected);
    if (!matches) store_.listener.call("compare", value, found, expected);
  }

  // Hold `storage` as the data of `value`. It must have the checksum `expected`, if there is one.
  void admit(const Ptr<Value>& value, StorageRef storage, const py::object& expected) {
    if (storage.nbytes() < value->nbytes) store_.listener.call("refuse", "different", value);
    if (!value->inverse.drifts) verify(value, storage, expected);
    value->storage = std::move(storage);
    value->restored = true;
    value->charge();
    use(value).fresh = true;
  }

  // Whether backward will come back for `value` after this replay.
  bool is_wanted(Value& value, const Recipe* besides = nullptr) const {
    auto saves = value.saves.lock();
    return (saves && !saves->is_spent(store_.backward)) || is_awaited(value, besides);
  }

  // The replay is done with `value`: keep it for later, or let it go.
  void retire(const Ptr<Value>& value) {
    Use& mine = use(value);
    mine.borrowed = StorageRef();
    if (std::exchange(mine.fresh, false) && value->storage) {
      if (value != target_ && !is_wanted(*value)) {
        store_.drop(value);
      } else if (value->inverse.chain && !value->packed) {
        advance_chain(store_, value);
      }
    }
    if (value->is_charged()) value->mark_changed();
  }

  void clean_up() {
    Values left;
    for (auto& [id, mine] : uses_) {
      if (mine.pins || mine.fresh) left.push_back(mine.value);
      mine.value->pins -= std::exchange(mine.pins, 0);
    }
    std::sort(left.begin(), left.end(), [](auto& a, auto& b) { return a->id < b->id; });
    for (const auto& value : left) retire(value);
  }

  Store& store_;
  Ptr<Value> target_;
  std::unordered_map<int64_t, Use> uses_;
};

// Return the data of `value`. If it had to be restored, the tape now holds it.
inline StorageRef fetch(Store& store, const Ptr<Value>& value) {
  StorageRef storage = value->live_storage();
  return storage ? storage : Replay(store, value).run();
}

}  // namespace retape
