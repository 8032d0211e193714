// Values, recipes and saves. saved/runtime/engine/graph.py defines them, and says what each field
// means; this is the same thing in C++.
//
// Every object here is made, changed and destroyed with the GIL held.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>

#include <memory>
#include <unordered_map>

#include "checksum.h"
#include "tensors.h"

namespace retape {

struct Value;
struct Recipe;
struct Saves;

// What a store shares with its values, which may outlive it.
struct Journal {
  int64_t held = 0, next_id = 0, first_id = 0;
  uint64_t fingerprint = 0;
  bool eager = false;
  ska::flat_hash_map<int64_t, Value*> values;
  ska::flat_hash_map<const c10::StorageImpl*, Value*> links;
  std::vector<Value*> changed;
  std::vector<int64_t> gone;
  std::vector<Weak<Value>> loose;

  void note(int64_t a, int64_t b) { fingerprint = mix(fingerprint + a, b); }
};

struct Charge {
  Ptr<Journal> journal;
  int64_t nbytes;

  Charge(Ptr<Journal> to, int64_t count) : journal(std::move(to)), nbytes(count) {
    journal->held += nbytes;
  }
  Charge(const Charge&) = delete;
  ~Charge() { journal->held -= nbytes; }
};

struct Names {
  static constexpr int kLongestChain = 8;
  py::tuple entries;
  Ptr<Names> source;
  Layout source_layout;
  int depth = 0;

  void copies(const Ptr<Names>& from, const Layout& layout) {
    if (from->depth >= kLongestChain) from->source = nullptr, from->depth = 0;
    source = from, source_layout = layout, depth = from->depth + 1;
  }
  bool has_tags() const { return !entries.empty() || (source && source->has_tags()); }
};

struct Record {
  py::object module = py::none(), producer = py::none();
  py::object reason = py::none(), packed_by = py::none();
  int64_t saved_bytes = 0, packed_bytes = 0;
  bool unread = false, closed = false;
  c10::SmallVector<std::pair<Ptr<Names>, Layout>, 1> views;
  Weak<Value> value;
};

// What _torch/operators.py says of an ATen operator, as far as the quick route needs it.
struct Operator {
  enum Copies { kNo, kFirst, kScaled, kRepeated };
  enum Product { kNone, kMatmul, kSummedMatmul, kConvolution, kAttention };

  py::object described, name;
  bool quick, quick_if_untrusted, replayable, asks_off_cpu, lowered_inside, shape_only;
  bool first_output_only, keeps_two_values, updates, anonymous;
  int copies, product, dropout;
};

// One operator call, with its tensors taken out.
struct Call {
  struct Slot {
    int argument, item, parent;  // item: the place in a list, or -1. parent: -1 for a mere shape.
    Layout layout;
    c10::Device device;
  };

  c10::OperatorHandle handle;
  std::vector<c10::IValue> arguments;
  c10::SmallVector<Slot, 2> slots;
  caffe2::TypeMeta default_dtype;
};

struct Value : std::enable_shared_from_this<Value> {
  Ptr<Journal> journal;
  int64_t id, nbytes, epoch;
  Layout layout;
  c10::Device device;

  py::object producer = py::none(), cause = py::none();
  Ptr<Recipe> recipe, latent;
  int output = 0;
  Ptr<Names> names;
  bool outside = false, parameter = false, gathered = false, mask = false, opaque = false;
  bool undefined = false, unchecked = false, inexact = false;

  Weak<Saves> saves;
  c10::SmallVector<Weak<Recipe>, 2> readers;
  int pins = 0;
  bool in_use = false;

  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> link;
  Ptr<Value> owned;  // itself, while only the forward code's tensor may keep it alive
  Held storage;
  py::object packed = py::none(), owner;
  bool pending = false, charged = false, restored = false, watched = false, swapped = false;

  py::object policy = py::none(), lineage = py::none();
  bool fixed = false, anchor = false, anchored = false;
  int64_t rebuilt_from_it = 0;
  Ptr<Record> record;

  int64_t version = 0;
  std::optional<c10::VariableVersion> watch;
  py::object checksum = py::none();

  int64_t changed_at = -1;
  bool told = false;

  Value(Ptr<Journal> to, const c10::StorageImpl& memory, Layout view, int64_t when)
      : journal(std::move(to)),
        id(journal->next_id++),
        nbytes(memory.nbytes()),
        epoch(when),
        layout(std::move(view)),
        device(memory.device()) {
    journal->values.emplace(id, this);
  }

  ~Value() {
    unlink();
    if (charged) journal->held -= nbytes;
    journal->values.erase(id);
    if (told) journal->gone.push_back(id);
    if (changed_at >= 0) {
      auto& changed = journal->changed;
      (changed[changed_at] = changed.back())->changed_at = changed_at;
      changed.pop_back();
    }
  }

  void touch() {
    journal->note(id - journal->first_id, nbytes);
    if (changed_at >= 0) return;
    changed_at = journal->changed.size();
    journal->changed.push_back(this);
  }

  // The caller must hold a reference of its own, as this may drop the only other one.
  void unlink() {
    if (link) journal->links.erase(link->_unsafe_get_target());
    link.reset();
    owned.reset();
  }

  Held live_storage() const {
    if (storage) return storage;
    if (swapped) return Held(unwrap(owner).storage());
    auto alive = link ? link->lock() : nullptr;
    return alive ? Held(c10::Storage(std::move(alive))) : Held();
  }

  const Ptr<Names>& named() { return names ? names : names = make<Names>(); }
  bool is_linked() const { return link && !link->expired(); }
  bool is_saved() const { return !saves.expired(); }
  bool is_packed() const { return !packed.is_none(); }
  bool is_stale() const { return watch && watch->current_version() > version; }
  bool is_inverted() const;

  // Whether `test` holds for any live recipe that reads this value, trying the newest first.
  template <class Test>
  bool any_reader(Test test) {
    while (!readers.empty() && readers.back().expired()) readers.pop_back();
    for (size_t i = readers.size(); i-- > 0;) {
      if (auto reader = readers[i].lock(); reader && test(reader)) return true;
    }
    return false;
  }
  bool is_read() {
    return any_reader([](auto&) { return true; });
  }

  void charge() {
    pending = false;
    if (!charged && !parameter) charged = true, journal->held += nbytes;
    touch();
  }
  void uncharge() {
    if (charged) charged = false, journal->held -= nbytes;
    touch();
  }
  void sever() {
    auto gone = std::make_pair(std::move(recipe), std::move(latent));
    touch();
  }
  void release();
};

struct Recipe : std::enable_shared_from_this<Recipe> {
  using Parents = c10::SmallVector<Ptr<Value>, 3>;

  Ptr<Journal> journal;
  int64_t id;
  Parents parents;
  c10::SmallVector<Weak<Value>, 1> made;
  std::optional<Call> call;
  py::object action = py::none(), op = py::none(), name;
  Value* overwrites = nullptr;
  bool inverse = false, exact = true, is_latent = false, due = false, told = false;
  int64_t flops = 0, read = 0, written = 0, depth = 0, quiet_depth = 0;

  explicit Recipe(Ptr<Journal> to) : journal(std::move(to)), id(journal->next_id++) {}

  ~Recipe() {
    if (told) journal->gone.push_back(id);
    // Destroying a long chain by recursion would overflow the stack.
    static thread_local Parents* doomed = nullptr;
    action = py::object();
    if (doomed) {
      std::move(parents.begin(), parents.end(), std::back_inserter(*doomed));
      return;
    }
    for (doomed = &parents; !parents.empty();) {
      Ptr<Value> last = std::move(parents.back());
      parents.pop_back();
    }
    doomed = nullptr;
  }

  // Return the place of `value` among the parents, which it joins if need be.
  int reads(const Ptr<Value>& value) {
    auto& readers = value->readers;
    if (!readers.empty() && readers.back().lock().get() == this) {
      return std::find(parents.begin(), parents.end(), value) - parents.begin();
    }
    if (readers.size() >= 64 && readers.size() == readers.capacity()) {
      auto dead = [](auto& reader) { return reader.expired(); };
      readers.erase(std::remove_if(readers.begin(), readers.end(), dead), readers.end());
    }
    readers.push_back(weak_from_this());
    parents.push_back(value);
    journal->note(value->id - journal->first_id, 0);
    if (const auto& source = value->recipe ? value->recipe : value->latent) {
      depth = std::max(depth, source->depth);
      quiet_depth = std::max(quiet_depth, source->quiet_depth);
    }
    return parents.size() - 1;
  }

  void makes(const Ptr<Value>& value, int position) {
    auto self = shared_from_this();
    value->sever();
    (is_latent && !journal->eager ? value->latent : value->recipe) = self;
    value->output = position;
    made.push_back(value);
  }

  c10::SmallVector<Ptr<Value>, 3> results() const {
    c10::SmallVector<Ptr<Value>, 3> found;
    for (const auto& weak : made) {
      auto value = weak.lock();
      if (value && (value->recipe.get() == this || value->latent.get() == this)) {
        found.push_back(std::move(value));
      }
    }
    return found;
  }
};

inline bool Value::is_inverted() const {
  return recipe && recipe->inverse;
}

// The tensor object that was saved, watched in case its `.data` is replaced.
struct Original {
  py::object strong, weak;
  const c10::StorageImpl* storage;
  Layout layout;
  int64_t version;
  bool swapped = false;

  py::object get() const { return strong ? strong : weak ? weak() : py::none(); }

  bool is_swapped() {
    if (py::object tensor = get(); !swapped && !tensor.is_none()) {
      swapped = storage_of(unwrap(tensor)) != storage || !layout->describes(unwrap(tensor));
      swapped &= version_of(unwrap(tensor)) == version;
      if (swapped) strong = tensor;
    }
    return swapped;
  }

  bool is_spare() const { return strong.ref_count() == 1 || version_of(unwrap(strong)) != version; }

  void weaken() {
    if (!strong || is_swapped()) return;
    if (strong.ref_count() > 1) weak = py::weakref(strong);
    strong = py::object();
  }
};

struct Saves {
  Ptr<Value> value;
  bool frozen = false;
  int64_t writes = 0, count = 0, position = 0, last_pass = -1, unpacked = 0;
  py::object unresolved = py::none();
  c10::SmallVector<Weak<Original>, 1> originals;

  ~Saves() {
    if (value) value->touch();
  }

  bool is_spent(int64_t backward) const { return last_pass == backward && unpacked >= count; }

  // Let go of the saved tensor objects: all, or those that nothing else holds.
  void weaken(bool all) {
    for (size_t i = originals.size(); i-- > 0;) {
      auto original = originals[i].lock();
      if (original && original->strong && (all || original->is_spare())) {
        original->weaken();
      }
      if (!original || !original->strong || original->swapped) {
        originals.erase(originals.begin() + i);
      }
    }
  }
};

inline void Value::release() {
  if (auto mine = saves.lock()) mine->weaken(true);
  if (link) journal->loose.push_back(weak_from_this());
  pending = false;
  uncharge();
  storage = Held();
}

struct Handle {
  py::object owner;  // keeps `store` alive
  struct Store* store;
  std::optional<c10::VariableVersion> watch;
  int64_t version = 0, position = 0, writes = 0, last_pass = -1;
  c10::Device device = at::kCPU;

  Ptr<Saves> saves;
  Ptr<Original> original;
  Held weights;  // for a view of a parameter, in place of `tensor`
  py::object tensor = py::none(), packed = py::none(), notes = py::none();

  Ptr<Record> record;
  Layout layout;
  Ptr<Names> names;
  py::object module = py::none(), producer = py::none();
  bool is_parameter = false, is_leaf = false, is_mask = false;

  ~Handle() { leave(); }

  py::object held_tensor() const {
    if (!weights) return tensor;
    at::Tensor view = layout->on(weights.storage());
    if (watch && !view.is_inference()) view.unsafeGetTensorImpl()->set_version_counter(*watch);
    return wrap(view);
  }

  // Stop being one of the saves of a value.
  void leave() {
    if (saves) {
      --saves->count;
      if (last_pass != -1 && last_pass == saves->last_pass) --saves->unpacked;
    }
    saves = nullptr;
  }
};

}  // namespace retape
