// Values, and the recipes that remake them.
//
// A value is the contents of one storage between two writes. One without a recipe is a root: if
// anything needs it, it has to be stored.
//
// References run from a handle to its saves, to their value, to its recipe, to the recipe's inputs.
// All that point the other way are weak, so reference counting frees a graph as soon as autograd
// lets go of it. Every object here is made, changed and destroyed with the GIL held.
//
// `Ledger::held` is the bytes of all values that reside on the tape, plus all live charges. Values
// and recipes take their ids from one counter, so ids are in the order of the forward pass.
#pragma once

#include <deque>
#include <set>

#include "checksum.h"
#include "tensors.h"

namespace retape {

struct Value;
struct Recipe;
struct Saves;
struct Handle;
using Values = std::vector<Ptr<Value>>;

// The counts and indexes that a store shares with its values, which may outlive it.
struct Ledger {
  int64_t held = 0;
  int64_t next_id = 0;
  int64_t first_id = 0;      // of the latest block
  uint64_t fingerprint = 0;  // of that block so far; equal steps give equal fingerprints
  ska::flat_hash_map<int64_t, Value*> values;
  ska::flat_hash_map<const c10::StorageImpl*, Value*> links;
  std::vector<Weak<Value>> to_unlink;  // when the epoch ends, unless the tape holds their data
  std::set<int64_t> spare_roots;       // no save accounts for them, and they could be given up
  // What the planner has yet to be told.
  std::vector<Value*> changed;
  std::vector<int64_t> gone;

  void add_to_fingerprint(int64_t a, int64_t b) { fingerprint = mix(fingerprint + a, b); }
};

// Bytes that count as held for as long as this object lives.
struct Charge {
  Ptr<Ledger> ledger;
  int64_t nbytes;

  Charge(Ptr<Ledger> to, int64_t count) : ledger(std::move(to)), nbytes(count) {
    ledger->held += nbytes;
  }
  Charge(const Charge&) = delete;
  ~Charge() { ledger->held -= nbytes; }
};

// The tags on one value. They outlive its data.
struct Names {
  static constexpr int kLongestChain = 8;
  py::tuple entries;  // each has a layout, a name and fields
  Ptr<Names> source;  // those of the value that this one is a copy of
  Layout source_layout;
  int depth = 0;

  void set_source(const Ptr<Names>& from, const Layout& layout) {
    if (from->depth >= kLongestChain) {
      from->source = nullptr;
      from->depth = 0;
    }
    source = from;
    source_layout = layout;
    depth = from->depth + 1;
  }
  bool has_tags() const { return !entries.empty() || (source && source->has_tags()); }
};

// One storage's line in the report. It keeps no data alive.
struct Record {
  py::object module, producer, reason, packed_by;
  int64_t saved_bytes = 0, packed_bytes = 0;
  bool unread = false;  // backward needs only its shape
  bool closed = false;  // its block is over, so a later save begins another record
  c10::SmallVector<std::pair<Ptr<Names>, Layout>, 1> views;
  Weak<Value> value;
};

// Values that are rebuilt from one another by inverses. Only the last few stay in memory.
struct Chain {
  size_t capacity = 2;
  bool is_buffer = false;  // they are the states of one buffer
  std::deque<int64_t> recent;
};

// These two have the members of the enums in saved/store, in the same order.
enum class Origin { kParameter, kOutside, kReplayable, kOpaque };
enum class Residence { kUser, kTape, kDropped, kPacked, kFar };

// Whose storage it is. A gathered parameter is freed, and refilled with the same contents.
enum class Owner { kBlock, kCaller, kParameter, kGathered };
// A mask takes at most two values. A workspace has undefined gaps.
enum class Contents { kOrdinary, kMask, kUninitialised, kWorkspace };
// What a rule asks for. It has the members of the enum in saved/store.
enum class Treatment { kNone, kKeep, kRecompute, kUndo, kPack };
// A value that is tagged for a rule is kept, so that its copies can be rebuilt from it.
enum class Anchor { kNone, kCopy, kTagged };

struct Value : std::enable_shared_from_this<Value> {
  const Ptr<Ledger> ledger;
  const int64_t id, nbytes;
  const Layout layout;
  const c10::Device device;
  int64_t epoch;

  // Where it came from.
  Owner owner = Owner::kBlock;
  Contents contents = Contents::kOrdinary;
  Ptr<Recipe> recipe;
  int output = 0;  // its position among the recipe's results

  // Who needs it.
  Weak<Saves> saves;
  c10::SmallVector<Weak<Recipe>, 2> readers;
  int64_t weight_saved_in = -1;  // for a parameter, the first id of the last block that saved it
  int pins = 0;                  // steps of a running replay that are yet to read it
  bool in_use = false;           // the running backward node has unpacked it

  // The forward pass's storage, while that holds this value.
  std::optional<WeakStorage> link;
  Ptr<Value> keep_alive;  // keeps the recipe of a tensor that the forward code may yet use
  StorageRef storage;
  py::object packed;
  bool restored = false;  // it has been brought back before
  bool polled = false;    // it is in the store's list of values to poll

  struct {
    Treatment treatment = Treatment::kNone;
    py::object policy;
    bool fixed = false;  // no limit may evict it
    Anchor anchor = Anchor::kNone;
  } rule;

  struct {
    Ptr<Chain> chain;
    int64_t longest = 0;  // the length of the longest chain that starts here
    bool drifts = false;  // it was, or will be, rebuilt through an inverse that is not exact
  } inverse;

  // How a change would be noticed.
  struct {
    int64_t version = 0;  // the highest that the writes seen so far explain
    std::optional<c10::VariableVersion> counter;
    py::object checksum;
    py::object sibling_checksum;  // for a workspace, that of the first result of its call
    py::object parameter;         // the one that it is the data of
    bool swapped = false;  // that data was taken away, and is read from there once it is back
  } check;

  // For rules and the report.
  struct {
    py::object producer, cause;
    bool unrecorded = false;  // its operator could not be given a recipe
    Ptr<Names> names;
    Ptr<Record> record;
  } label;

  // For the planner.
  int64_t changed_at = -1;  // its place in `Ledger::changed`
  bool reported = false;

  Value(Ptr<Ledger> to, const c10::StorageImpl& memory, Layout view, int64_t when)
      : ledger(std::move(to)),
        id(ledger->next_id++),
        nbytes(memory.nbytes()),
        layout(std::move(view)),
        device(memory.device()),
        epoch(when) {
    ledger->values.emplace(id, this);
  }

  ~Value() {
    unlink();
    if (is_charged()) ledger->held -= nbytes;
    ledger->values.erase(id);
    ledger->spare_roots.erase(id);
    if (reported) ledger->gone.push_back(id);
    if (changed_at < 0) return;
    Value* last = ledger->changed.back();
    ledger->changed[changed_at] = last;
    last->changed_at = changed_at;
    ledger->changed.pop_back();
  }

  Origin origin() const {
    if (is_parameter()) return Origin::kParameter;
    if (recipe) return Origin::kReplayable;
    return owner == Owner::kCaller ? Origin::kOutside : Origin::kOpaque;
  }
  Residence residence() const { return residence_; }

  bool is_parameter() const { return owner == Owner::kParameter || owner == Owner::kGathered; }
  bool is_charged() const { return residence_ == Residence::kTape; }
  // The tape holds it, but the forward code may too, so evicting it would free nothing yet.
  bool is_pending() const { return residence_ == Residence::kUser && storage && !is_parameter(); }
  bool is_evictable() const { return is_charged() && !pins && !in_use && !rule.fixed; }
  bool is_linked() const { return link && !link->expired(); }
  bool is_saved() const { return !saves.expired(); }
  bool is_mask() const { return contents == Contents::kMask; }
  bool is_workspace() const { return contents == Contents::kWorkspace; }
  bool is_stale() const {
    return check.counter && check.counter->current_version() > check.version;
  }
  bool is_inverted() const;

  // Return the data, if it is in memory for the tape's sake or anyone else's.
  StorageRef live_storage() const {
    if (storage) return storage;
    if (check.swapped) return StorageRef(unwrap(check.parameter).storage());
    auto alive = link ? link->lock() : nullptr;
    return alive ? StorageRef(c10::Storage(std::move(alive))) : StorageRef();
  }

  // Whether `test` holds for any live recipe that reads this value, trying the newest first.
  template <class Test>
  bool any_reader(Test test) {
    while (!readers.empty() && readers.back().expired()) readers.pop_back();
    for (size_t i = readers.size(); i-- > 0;) {
      const auto reader = readers[i].lock();
      if (reader && test(reader)) return true;
    }
    return false;
  }
  bool is_read() {
    return any_reader([](auto&) { return true; });
  }
  std::vector<Ptr<Recipe>> live_readers() {
    std::vector<Ptr<Recipe>> found;
    any_reader([&](auto& reader) {
      found.push_back(reader);
      return false;
    });
    return found;
  }

  const Ptr<Names>& names() {
    if (!label.names) label.names = make_pooled<Names>();
    return label.names;
  }

  // Queue it for the planner. Every change to how a value is kept ends with this.
  void mark_changed() {
    ledger->add_to_fingerprint(id - ledger->first_id, nbytes);
    if (changed_at >= 0) return;
    changed_at = ledger->changed.size();
    ledger->changed.push_back(this);
  }

  // The caller must hold a reference of its own, as this may drop the only other one.
  void unlink() {
    if (link) ledger->links.erase(link->_unsafe_get_target());
    link.reset();
    keep_alive.reset();
  }

  void make_root() {
    // Freeing the recipe may run Python, so that waits until this value is in order.
    const auto old_recipe = std::move(recipe);
    mark_changed();
  }

  // Let no limit evict it.
  void fix() {
    rule.fixed = true;
    mark_changed();
  }

  void stop_checking_version() {
    check.counter.reset();
    check.parameter = py::object();
    check.swapped = false;
  }

  // The changes of residence.
  void charge() { move_to(is_parameter() ? Residence::kUser : Residence::kTape); }
  void share() { move_to(Residence::kUser); }
  void release();  // in saves.h
  void set_packed(py::object form) {
    packed = std::move(form);
    move_to(storage ? residence_ : absent());
  }

 private:
  Residence absent() const { return packed ? Residence::kPacked : Residence::kDropped; }

  // The only writer of the residence, and so of the value's share of the bytes held.
  void move_to(Residence next) {
    if (is_charged()) ledger->held -= nbytes;
    residence_ = next;
    if (is_charged()) ledger->held += nbytes;
    mark_changed();
  }

  Residence residence_ = Residence::kUser;
};

using Storages = c10::SmallVector<c10::Storage, 4>;

// What a recipe does: it takes a storage for each parent, and returns one for each result.
struct Computation {
  virtual ~Computation() = default;
  virtual Storages run(const Recipe& recipe, const Storages& inputs) const = 0;
};

// A way to make one or more values from others.
struct Recipe : std::enable_shared_from_this<Recipe> {
  using Parents = c10::SmallVector<Ptr<Value>, 3>;

  const Ptr<Ledger> ledger;
  const int64_t id;
  py::object name;
  Parents parents;
  Layout first_layout;  // how it views the first of them
  c10::SmallVector<Weak<Value>, 1> made;
  Ptr<Computation> computation;
  py::object action;            // if it is written in Python
  Value* overwrites = nullptr;  // the parent whose storage becomes the result
  bool inverse = false;         // it runs against the direction of the forward pass
  bool exact = true;
  bool due = false;  // a dropped value waits for it to run
  bool reported = false;
  int64_t flops = 0, bytes_read = 0, bytes_written = 0;
  int64_t depth = 0;          // the work since the roots: 1 for an operator, 100 for a product
  int64_t no_grad_depth = 0;  // the operators in a row that ran without gradients

  Recipe(Ptr<Ledger> to, py::object called)
      : ledger(std::move(to)), id(ledger->next_id++), name(std::move(called)) {}

  ~Recipe() {
    if (reported) ledger->gone.push_back(id);
    computation = nullptr;
    action = py::object();
    // Destroying a long chain by recursion would overflow the stack.
    static thread_local Parents* doomed = nullptr;
    if (doomed) {
      std::move(parents.begin(), parents.end(), std::back_inserter(*doomed));
      return;
    }
    doomed = &parents;
    while (!parents.empty()) {
      Ptr<Value> last = std::move(parents.back());
      parents.pop_back();
    }
    doomed = nullptr;
  }

  // Return the place of `value` among the parents, which it joins if need be.
  int add_input(const Ptr<Value>& value, const Layout& layout) {
    auto& readers = value->readers;
    if (!readers.empty() && readers.back().lock().get() == this) {
      return std::find(parents.begin(), parents.end(), value) - parents.begin();
    }
    // A parameter outlives many recipes.
    if (readers.size() >= 64 && readers.size() == readers.capacity()) {
      auto is_dead = [](auto& reader) { return reader.expired(); };
      readers.erase(std::remove_if(readers.begin(), readers.end(), is_dead), readers.end());
    }
    readers.push_back(weak_from_this());
    if (parents.empty()) first_layout = layout;
    parents.push_back(value);
    ledger->add_to_fingerprint(value->id - ledger->first_id, 0);
    if (const auto& source = value->recipe) {
      depth = std::max(depth, source->depth);
      no_grad_depth = std::max(no_grad_depth, source->no_grad_depth);
    }
    return parents.size() - 1;
  }

  void add_result(const Ptr<Value>& value, int position) {
    auto self = shared_from_this();
    value->make_root();
    value->recipe = self;
    value->output = position;
    made.push_back(value);
  }

  c10::SmallVector<Ptr<Value>, 3> results() const {
    c10::SmallVector<Ptr<Value>, 3> found;
    for (const auto& weak : made) {
      auto value = weak.lock();
      if (value && value->recipe.get() == this) found.push_back(std::move(value));
    }
    return found;
  }
};

inline bool Value::is_inverted() const {
  return recipe && recipe->inverse;
}

}  // namespace retape
