// What autograd holds in place of its saved tensors.
//
// Each save has a handle, and all the handles of one storage share a `Saves`, which owns the value.
// Saved-tensor hooks switch off autograd's check for writes, so a handle keeps the version counter,
// and the unpack hook does that check itself.
#pragma once

#include "graph.h"

namespace retape {

// The tensor object that was saved. Autograd reads its `.data` anew, should that be replaced.
//
// It is held strongly only while the forward code holds it too. Once its version has risen,
// autograd refuses it anyway, and its history may lead back to the node that saved it.
struct Original {
  py::object strong, weak;
  const c10::StorageImpl* storage;
  Layout layout;
  int64_t version;
  bool swapped = false;
  bool for_function = false;  // a Function's backward may tell it from any other object

  py::object get() const {
    if (strong) return strong;
    return weak ? weak() : py::none();
  }

  // Whether its `.data` has been replaced. From then on it is held for good.
  bool is_swapped() {
    if (swapped) return true;
    py::object object = get();
    if (object.is_none()) return false;
    const at::Tensor& tensor = unwrap(object);
    const bool moved = storage_of(tensor) != storage || !layout->describes(tensor);
    swapped = moved && version_of(tensor) == version;
    if (swapped) strong = object;
    return swapped;
  }

  bool is_written() const { return version_of(unwrap(strong)) != version; }
  bool is_unused() const { return strong.ref_count() == 1 || is_written(); }

  void weaken() {
    if (!strong || is_swapped()) return;
    if (for_function && !is_written() && python->is_marked(strong).cast<bool>()) return;
    if (strong.ref_count() > 1) weak = py::weakref(strong);
    strong = py::object();
  }
};

// All the saves of one storage. Like autograd's own, they follow the storage through writes, and
// leave it to the version counter to object. Only an inverse keeps them at their value.
struct Saves {
  Ptr<Value> value;
  bool frozen = false;  // the storage has moved on, and its version no longer speaks for these
  int64_t writes = 0;   // how many they have followed
  int64_t count = 0;
  int64_t position = 0;               // the number of the last node that saved it
  int64_t last_pass = -1;             // the latest backward pass that unpacked any
  int64_t unpacked = 0;               // how many that pass has
  std::vector<Weak<Handle>> waiting;  // those that rules and hooks have yet to see
  c10::SmallVector<Weak<Original>, 1> originals;

  ~Saves() {
    if (value) value->mark_changed();
  }

  // Whether that backward pass has unpacked each of them.
  bool is_spent(int64_t backward) const { return last_pass == backward && unpacked >= count; }

  // Let go of the saved tensor objects: all, or those that nothing else holds.
  void weaken_all() { weaken(/*only_unused=*/false); }
  void weaken_unused() { weaken(/*only_unused=*/true); }

 private:
  void weaken(bool only_unused) {
    for (size_t i = originals.size(); i-- > 0;) {
      auto original = originals[i].lock();
      const bool is_held = original && original->strong;
      if (is_held && (!only_unused || original->is_unused())) original->weaken();
      const bool is_settled = !is_held || !original->strong || original->swapped;
      if (is_settled) originals.erase(originals.begin() + i);
    }
  }
};

inline void Value::release() {
  if (auto mine = saves.lock()) mine->weaken_all();
  if (link) ledger->to_unlink.push_back(weak_from_this());
  move_to(absent());
  storage = StorageRef();
}

// What autograd holds for one save. The data is in `saves`, `packed` or `tensor`, if at all.
struct Handle {
  py::object listener;  // keeps `store` alive
  struct Store* store;
  std::optional<c10::VariableVersion> counter;
  int64_t version = 0;
  int64_t position = 0;    // the number of the node that saved it
  int64_t last_pass = -1;  // the latest backward pass that unpacked it
  int64_t writes = 0;      // `Saves::writes` when it was saved
  c10::Device device = at::kCPU;

  Ptr<Saves> saves;
  Ptr<Original> original;
  py::object packed;
  py::object tensor;   // a parameter or a special tensor, held as it is
  StorageRef weights;  // for a view of a parameter, in place of `tensor`

  Layout layout;
  Ptr<Names> names;
  Ptr<Record> record;
  py::object module, producer, notes;
  bool is_parameter = false, is_leaf = false, is_mask = false;

  ~Handle() { leave_saves(); }

  py::object held_tensor() const {
    if (!weights) return tensor;
    at::Tensor view = layout->on(weights.storage());
    if (counter && !view.is_inference()) view.unsafeGetTensorImpl()->set_version_counter(*counter);
    return wrap(view);
  }

  // Keep `form` in place of the data, or without one nothing but the shape.
  void hand_over(py::object form) {
    if (original) {
      original = make_pooled<Original>(*original);  // other saves may share it
      original->weaken();
    }
    leave_saves();
    tensor = py::object();
    weights = StorageRef();
    packed = std::move(form);
  }

 private:
  void leave_saves() {
    if (!saves) return;
    --saves->count;
    if (last_pass != -1 && last_pass == saves->last_pass) --saves->unpacked;
    saves = nullptr;
  }
};

}  // namespace retape
