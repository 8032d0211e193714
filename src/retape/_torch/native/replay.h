// Bringing a value back. The twin of saved/runtime/engine/replay.py, which has the reasons.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <queue>

#include "dial.h"

namespace retape {

// The tape's own tensor code runs unrecorded, and free of the caller's autocast or vmap.
class Working {
 public:
  explicit Working(Store& store)
      : store_(store), was_busy_(std::exchange(store.busy, true)), guard_(neutral()) {}
  ~Working() { store_.busy = was_busy_; }

 private:
  static c10::impl::LocalDispatchKeySet neutral() {
    auto keys = c10::impl::tls_local_dispatch_key_set();
    keys.included_ =
        keys.included_ - DispatchKeySet({DispatchKey::VmapMode, DispatchKey::FuncTorchVmapMode,
                                         DispatchKey::FuncTorchDynamicLayerFrontMode,
                                         DispatchKey::FuncTorchDynamicLayerBackMode});
    keys.excluded_ = c10::default_excluded_set | DispatchKeySet(kKey);
    return keys;
  }

  Store& store_;
  bool was_busy_;
  c10::impl::ForceDispatchKeyGuard guard_;
};

using Storages = c10::SmallVector<c10::Storage, 4>;

inline Storages repeat(const Call& call, const Storages& inputs) {
  py::gil_scoped_release unlocked;
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  torch::jit::Stack stack = call.arguments;
  int copied = -1;
  for (const auto& [argument, item, parent, layout, device] : call.slots) {
    at::Tensor tensor = parent >= 0 ? layout->on(inputs[parent])
                                    : at::empty_strided(layout->size, layout->stride,
                                                        at::device(device).dtype(layout->dtype));
    if (item < 0) {
      stack[argument] = std::move(tensor);
      continue;
    }
    if (std::exchange(copied, argument) != argument) {
      stack[argument] = stack[argument].toList().copy();
    }
    stack[argument].toList().set(item, std::move(tensor));
  }
  const auto ambient = c10::get_default_dtype();
  auto restore = c10::make_scope_exit([&] {
    if (ambient != call.default_dtype) c10::set_default_dtype(ambient);
  });
  if (ambient != call.default_dtype) c10::set_default_dtype(call.default_dtype);
  call.handle.callBoxed(stack);
  Storages outputs;
  for (const auto& result :
       stack.size() == 1 && stack[0].isList() ? stack[0].toListRef() : c10::ArrayRef(stack)) {
    const bool has = result.isTensor() && result.toTensor().has_storage();
    outputs.push_back(has ? result.toTensor().storage() : c10::Storage());
  }
  return outputs;
}

// Whether a recipe that is yet to run reads `value`.
inline bool is_awaited(Value& value, const Recipe* besides = nullptr) {
  return value.any_reader([&](auto& reader) {
    if (reader.get() == besides || !(reader->due || reader->inverse)) return false;
    const auto results = reader->results();
    return std::any_of(results.begin(), results.end(), [](auto& made) { return !made->storage; });
  });
}

class Replay {
 public:
  Replay(Store& store, Ptr<Value> target) : store_(store), target_(std::move(target)) {}

  Held run() {
    try {
      for (const auto& recipe : plan()) step(recipe);
      Held result = input(target_);
      clean_up();
      return result;
    } catch (...) {
      py::error_scope pending;
      clean_up();
      throw;
    }
  }

 private:
  struct Use {
    Ptr<Value> value;
    int pins = 0;
    bool fresh = false;
    Held borrowed;
  };
  struct Task {
    Ptr<Recipe> recipe;
    int blockers = 0;
    c10::SmallVector<int64_t, 2> unlocks;
  };

  Use& use(const Ptr<Value>& value) {
    Use& found = uses_[value->id];
    if (!found.value) found.value = value;
    return found;
  }

  std::vector<Ptr<Recipe>> plan() {
    std::unordered_map<int64_t, Task> tasks;
    std::vector<std::pair<Ptr<Value>, int64_t>> stack{{target_, -1}};
    while (!stack.empty()) {
      auto [value, reader] = std::move(stack.back());
      stack.pop_back();
      ++use(value).pins;
      if (!value->pins++ && value->charged) value->touch();
      if (value->storage || value->is_packed()) continue;
      if ((use(value).borrowed = value->live_storage())) continue;
      if (!value->recipe) store_.ask("refuse", "missing", value);
      auto [task, is_new] = tasks.try_emplace(value->recipe->id, Task{value->recipe});
      if (is_new) {
        for (const auto& parent : value->recipe->parents) stack.emplace_back(parent, task->first);
      }
      if (reader != -1) ++tasks[reader].blockers, task->second.unlocks.push_back(reader);
    }
    std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> ready;
    for (const auto& [id, task] : tasks) {
      if (!task.blockers) ready.push(id);
    }
    std::vector<Ptr<Recipe>> order;
    while (!ready.empty()) {
      const Task& task = tasks[ready.top()];
      ready.pop();
      order.push_back(task.recipe);
      for (int64_t reader : task.unlocks) {
        if (!--tasks[reader].blockers) ready.push(reader);
      }
    }
    TORCH_INTERNAL_ASSERT(order.size() == tasks.size(), "recipes form a cycle");
    return order;
  }

  void step(const Ptr<Recipe>& recipe) {
    make_room(*recipe);
    Storages inputs;
    bool inexact = !recipe->exact;
    for (const auto& parent : recipe->parents) {
      inputs.push_back(input(parent).storage());
      inexact |= parent->inexact;
      if (parent.get() != recipe->overwrites) continue;
      if (use(parent).fresh && parent->pins == 1 && !is_wanted(*parent, recipe.get())) {
        parent->release();
      } else {
        inputs.back() = Held::from(store_.ask("copy_of", Held(inputs.back()).object())).storage();
      }
    }
    Storages outputs = recipe->call ? repeat(*recipe->call, inputs) : perform(*recipe, inputs);
    inputs.clear();
    recipe->due = false;
    ++store_.replays, store_.replay_flops += recipe->flops;
    for (const auto& value : recipe->results()) {
      if (value->storage || !(value->pins || is_wanted(*value))) continue;
      value->inexact = inexact;
      admit(value, Held(outputs[value->output]), py::none());
      if (!value->pins) retire(value);
    }
    for (const auto& parent : recipe->parents) {
      --use(parent).pins;
      if (!--parent->pins) retire(parent);
    }
  }

  Storages perform(const Recipe& recipe, const Storages& inputs) {
    py::dict given;
    for (size_t i = 0; i < inputs.size(); ++i) {
      given[py::int_(recipe.parents[i]->id)] = Held(inputs[i]).object();
    }
    Storages outputs;
    for (py::handle made : recipe.action(given)) {
      const bool has = THPVariable_Check(made.ptr()) && unwrap(made).has_storage();
      outputs.push_back(has ? unwrap(made).storage() : c10::Storage());
    }
    return outputs;
  }

  void make_room(const Recipe& recipe) {
    if (store_.dial) store_.dial->before_replay(recipe.name, recipe.written);
    if (store_.excess() <= 0) return;
    int64_t inputs = 0;
    for (const auto& parent : recipe.parents) {
      if (use(parent).fresh && parent->pins == 1) inputs += parent->nbytes;
    }
    store_.in_use += inputs;
    auto restore = c10::make_scope_exit([&] { store_.in_use -= inputs; });
    if (store_.excess() > 0) store_.ask("make_room");
  }

  Held input(const Ptr<Value>& value) {
    if (!value->storage && value->is_packed() && !use(value).borrowed) {
      py::object packed = value->packed;
      admit(value, Held::from(store_.ask("unpacked", value)), packed);
    }
    Held storage = value->storage ? value->storage : use(value).borrowed;
    if (storage.nbytes() < value->nbytes) store_.ask("refuse", "resized", value);
    if (!value->restored && value->is_stale()) store_.ask("refuse", "modified", value);
    return storage;
  }

  void admit(const Ptr<Value>& value, Held storage, py::object packed) {
    if (!value->checksum.is_none() && !value->inexact && !value->unchecked) {
      py::object found = store_.checksum(storage);
      if (!PyLong_Check(found.ptr()) || !found.equal(value->checksum)) {
        store_.ask("compare", value, found, packed);
      }
    }
    value->storage = std::move(storage), value->restored = true;
    value->charge();
    use(value).fresh = true;
  }

  bool is_wanted(Value& value, const Recipe* besides = nullptr) const {
    auto saves = value.saves.lock();
    return (saves && !saves->is_spent(store_.backward)) || is_awaited(value, besides);
  }

  void retire(const Ptr<Value>& value) {
    Use& mine = use(value);
    mine.borrowed = Held();
    if (std::exchange(mine.fresh, false) && value->storage) {
      if (value != target_ && !is_wanted(*value)) {
        store_.drop(value);
      } else if (!value->lineage.is_none() && !value->is_packed()) {
        value->lineage.attr("advance")(&store_, value);
      }
    }
    if (value->charged) value->touch();
  }

  void clean_up() {
    std::vector<Ptr<Value>> left;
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

inline Held fetch(Store& store, const Ptr<Value>& value) {
  Held storage = value->live_storage();
  return storage ? storage : Replay(store, value).run();
}

}  // namespace retape
