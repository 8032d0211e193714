// The native engine as a Python module, with the interface of saved/runtime/engine.

#include "watch.h"

namespace retape {
namespace {

#define FIELD(Class, name) def_readwrite(#name, &Class::name)
#define READ(Class, name) def_readonly(#name, &Class::name)
#define METHOD(Class, name) def(#name, &Class::name)

// Python cannot make these objects, only get them from a store.
template <class T>
using Class = py::class_<T, Ptr<T>>;

py::object device_object(c10::Device device) {
  return steal(THPDevice_New(device));
}

template <class Sequence>
py::list as_list(const Sequence& items) {
  py::list list;
  for (const auto& item : items) list.append(item);
  return list;
}

void bind_graph(py::module_& module) {
  Class<Charge>(module, "Charge").READ(Charge, nbytes);

  Class<Names>(module, "Names")
      .FIELD(Names, entries)
      .def_property_readonly("source",
                             [](Names& names) -> py::object {
                               if (!names.source) return py::none();
                               return py::make_tuple(names.source,
                                                     names.source_layout->to_python());
                             })
      .def("copies", [](Names& names, Ptr<Names> source, py::tuple layout) {
        names.copies(source, Layout::from(layout));
      });

  Class<Record>(module, "Record")
      .READ(Record, module)
      .FIELD(Record, producer)
      .FIELD(Record, reason)
      .FIELD(Record, packed_by)
      .FIELD(Record, packed_bytes)
      .FIELD(Record, unread)
      .def("tagged_views", &tagged_views)
      .def("add_view", [](Record& record, Ptr<Names> names, py::tuple layout) {
        record.views.emplace_back(names, Layout::from(layout));
      });

  Class<Entries>(module, "Entries")
      .def("__len__", [](Entries& entries) { return entries.size(); })
      .def("__iter__", [](Entries& entries) {
        py::list rows;
        for (const auto& entry : entries) rows.append(entry.to_python());
        return py::iter(rows);
      });

  Class<Value>(module, "Value")
      .READ(Value, id)
      .READ(Value, nbytes)
      .READ(Value, epoch)
      .READ(Value, recipe)
      .READ(Value, latent)
      .READ(Value, names)
      .READ(Value, pins)
      .READ(Value, restored)
      .READ(Value, pending)
      .READ(Value, charged)
      .READ(Value, packed)
      .READ(Value, record)
      .FIELD(Value, producer)
      .FIELD(Value, cause)
      .FIELD(Value, outside)
      .FIELD(Value, parameter)
      .FIELD(Value, gathered)
      .FIELD(Value, mask)
      .FIELD(Value, opaque)
      .FIELD(Value, undefined)
      .FIELD(Value, unchecked)
      .FIELD(Value, inexact)
      .FIELD(Value, policy)
      .FIELD(Value, lineage)
      .FIELD(Value, anchor)
      .FIELD(Value, anchored)
      .FIELD(Value, rebuilt_from_it)
      .FIELD(Value, version)
      .FIELD(Value, checksum)
      .def_property_readonly("layout", [](Value& v) { return v.layout->to_python(); })
      .def_property_readonly("device", [](Value& v) { return device_object(v.device); })
      .def_property_readonly("storage", [](Value& v) { return v.storage.object(); })
      .def("live_storage", [](Value& v) { return v.live_storage().object(); })
      .def("saved", [](Value& v) { return v.saves.lock(); })
      .def("dependents",
           [](Value& v) {
             py::list found;
             v.any_reader([&](auto& reader) { return found.append(reader), false; });
             return found;
           })
      .METHOD(Value, named)
      .METHOD(Value, is_linked)
      .METHOD(Value, is_read)
      .METHOD(Value, is_inverted)
      .METHOD(Value, charge)
      .METHOD(Value, release)
      .METHOD(Value, sever)
      .METHOD(Value, unlink)
      .def("demote",
           [](Value& v) {
             if (v.recipe) v.latent = std::move(v.recipe), v.touch();
           })
      .def("fix", [](Value& v) { v.fixed = true, v.touch(); })
      .def("unwatch", [](Value& v) { v.watch.reset(), v.owner = py::object(), v.swapped = false; })
      .def("keep", [](Value& v, py::handle storage) { v.storage = Held::from(storage), v.touch(); })
      .def("set_packed", [](Value& v, py::object packed) { v.packed = packed, v.touch(); })
      .def("take_saves", [](Value& v) { return std::exchange(v.saves, {}).lock(); });

  Class<Recipe>(module, "Recipe")
      .READ(Recipe, id)
      .READ(Recipe, action)
      .READ(Recipe, op)
      .READ(Recipe, name)
      .READ(Recipe, inverse)
      .READ(Recipe, is_latent)
      .READ(Recipe, due)
      .FIELD(Recipe, quiet_depth)
      .def_property_readonly("parents", [](Recipe& recipe) { return as_list(recipe.parents); })
      .METHOD(Recipe, makes)
      .def("results", [](Recipe& recipe) { return as_list(recipe.results()); })
      .def("first_input", [](Recipe& recipe) -> py::object {
        if (!recipe.call) return recipe.action.attr("views")[py::int_(0)];
        const auto& slot = recipe.call->slots[0];
        return py::make_tuple(recipe.parents[slot.parent], slot.layout->to_python());
      });

  Class<Saves>(module, "Saves")
      .READ(Saves, value)
      .READ(Saves, count)
      .READ(Saves, position)
      .FIELD(Saves, frozen)
      .FIELD(Saves, unresolved)
      .METHOD(Saves, is_spent)
      .def("follow", [](Ptr<Saves> saves, Ptr<Value> value) {
        saves->weaken(true);
        saves->value = value, value->saves = saves, value->touch();
      });

  Class<Handle>(module, "Handle")
      .READ(Handle, owner)
      .READ(Handle, version)
      .READ(Handle, position)
      .READ(Handle, saves)
      .def_property_readonly("tensor", &Handle::held_tensor)
      .READ(Handle, packed)
      .READ(Handle, record)
      .READ(Handle, names)
      .READ(Handle, module)
      .READ(Handle, producer)
      .READ(Handle, is_parameter)
      .READ(Handle, is_leaf)
      .READ(Handle, is_mask)
      .FIELD(Handle, notes)
      .def_property_readonly("device", [](Handle& h) { return device_object(h.device); })
      .def_property_readonly(
          "layout", [](Handle& h) { return h.layout ? h.layout->to_python() : py::none(); })
      .def("hand_over", [](Handle& h, py::object packed) {
        if (h.original) h.original = make<Original>(*h.original), h.original->weaken();
        h.leave(), h.tensor = py::none(), h.weights = Held(), h.packed = packed;
      });
}

Ptr<Recipe> new_recipe(Store& store, py::object action) {
  auto recipe = make<Recipe>(store.journal);
  for (py::handle view : action.attr("views")) recipe->reads(view[py::int_(0)].cast<Ptr<Value>>());
  recipe->action = action, recipe->op = action.attr("op"), recipe->name = action.attr("name");
  recipe->inverse = action.attr("inverse").cast<bool>();
  recipe->exact = action.attr("exact").cast<bool>();
  recipe->is_latent = action.attr("latent").cast<bool>();
  recipe->overwrites = action.attr("overwrites").cast<Value*>();
  std::tie(recipe->flops, recipe->read, recipe->written) =
      action.attr("work").cast<std::tuple<int64_t, int64_t, int64_t>>();
  recipe->depth += recipe->flops ? 100 : 1;
  store.journal->note(py::hash(recipe->name), recipe->flops);
  return recipe;
}

Ptr<Value> value_by_id(Store& store, int64_t id) {
  auto found = store.journal->values.find(id);
  return found == store.journal->values.end() ? nullptr : found->second->shared_from_this();
}

// It keeps the store alive.
py::object capsule_of(const Ptr<Store>& store) {
  py::object capsule = steal(PyCapsule_New(store.get(), nullptr, [](PyObject* self) {
    delete static_cast<Ptr<Store>*>(PyCapsule_GetContext(self));
  }));
  PyCapsule_SetContext(capsule.ptr(), new Ptr<Store>(store));
  return capsule;
}

// The two hooks are bare C functions, because they run for every save.
PyObject* pack_hook(PyObject* self, PyObject* tensor) {
  HANDLE_TH_ERRORS
  auto* store = static_cast<Store*>(PyCapsule_GetPointer(self, nullptr));
  return pack(*store, tensor, false, false).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_hook(PyObject*, PyObject* packed) {
  HANDLE_TH_ERRORS
  return unpack(handle_in(packed)).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyMethodDef kPackHook{"pack", pack_hook, METH_O, nullptr};
PyMethodDef kUnpackHook{"unpack", unpack_hook, METH_O, nullptr};

// As C functions, its entry and exit cannot be cut short by Ctrl-C.
struct WorkingBlock {
  Ptr<Store> store;
  std::optional<Locked> locked;
  std::optional<Working> working;
};

void bind_store(py::module_& module) {
  py::class_<Lock>(module, "Lock")
      .def("__enter__", &Lock::lock)
      .def("__exit__", [](Lock& lock, py::args) { lock.unlock(); });

  py::class_<WorkingBlock>(module, "Working")
      .def("__enter__",
           [](WorkingBlock& b) { b.locked.emplace(b.store->lock), b.working.emplace(*b.store); })
      .def("__exit__", [](WorkingBlock& b, py::args) { b.working.reset(), b.locked.reset(); });

  auto storage = [](py::handle object) { return torch::createStorage(object.ptr()); };
  Class<Store>(module, "Store")
      .def(py::init<py::handle, std::string>())
      .READ(Store, lock)
      .READ(Store, open)
      .READ(Store, epoch)
      .READ(Store, backward)
      .READ(Store, differentiable)
      .READ(Store, node)
      .READ(Store, in_use)
      .READ(Store, saves_made)
      .READ(Store, module)
      .READ(Store, forward_ops)
      .READ(Store, replays)
      .READ(Store, replay_flops)
      .READ(Store, replay_seconds)
      .READ(Store, peak)
      .FIELD(Store, limit)
      .READ(Store, busy)
      .FIELD(Store, records)
      .FIELD(Store, detailed)
      .FIELD(Store, undoes)
      .FIELD(Store, notifies)
      .FIELD(Store, prefetches)
      .FIELD(Store, sharded)
      .FIELD(Store, function_depth)
      .FIELD(Store, module_names)
      .def_property_readonly("timeline", [](Store& s) { return s.timeline.points; })
      .def(
          "make_dial", [](Store& s) { return s.dial = std::make_shared<Dial>(s); },
          py::keep_alive<0, 1>())
      .def_property_readonly("held", [](Store& s) { return s.journal->held; })
      .def_property_readonly("fingerprint", [](Store& s) { return s.journal->fingerprint; })
      .def_property_readonly("first_id", [](Store& s) { return s.journal->first_id; })
      .def_property_readonly("next_id", [](Store& s) { return s.journal->next_id; })
      .def_property_readonly("eager", [](Store& s) { return s.journal->eager; })
      .def("__len__", [](Store& s) { return s.journal->values.size(); })
      .METHOD(Store, excess)
      .METHOD(Store, is_quiet)
      .METHOD(Store, drop)
      .METHOD(Store, schedule)
      .METHOD(Store, sweep)
      .METHOD(Store, poll)
      .METHOD(Store, settle_all)
      .METHOD(Store, end_epoch)
      .METHOD(Store, tick)
      .METHOD(Store, enter_node)
      .METHOD(Store, news)
      .METHOD(Store, entries)
      .METHOD(Store, open_record)
      .METHOD(Store, sample)
      .METHOD(Store, begin_block)
      .def("working", [](Ptr<Store> s) { return new WorkingBlock{s}; })
      .def("value", &value_by_id)
      .def("recipe", &new_recipe)
      .def("evictable",
           [](Store& s, int64_t id) {
             auto value = value_by_id(s, id);
             return value && Store::is_evictable(*value) ? value : nullptr;
           })
      .def("reserve", [](Store& s, int64_t n) { return std::make_shared<Charge>(s.journal, n); })
      .def("find",
           [=](Store& s, py::handle m) { return s.find(storage(m).unsafeGetStorageImpl()); })
      .def("identify", [](Store& s, py::handle tensor) { return s.identify(unwrap(tensor)); })
      .def("begin",
           [=](Store& s, py::handle memory, py::tuple layout) {
             return s.begin(storage(memory).unsafeGetStorageImpl(), Layout::from(layout));
           })
      .def("succeed",
           [=](Store& s, Ptr<Value> old, py::handle memory, py::tuple layout) {
             return s.succeed(old, storage(memory), Layout::from(layout));
           })
      .def("hold", [=](Store& s, Ptr<Value> v, py::handle memory) { s.hold(v, storage(memory)); })
      .def("depend_on", [](Store& s, Ptr<Value> v, py::handle t) { s.depend_on(v, unwrap(t)); })
      .def("checksum", [](Store& s, py::handle memory) { return s.checksum(Held::from(memory)); })
      .def("latest_saves",
           [](Store& s) {
             py::list found;
             for (const auto& weak : s.latest) {
               if (auto handle = weak.lock()) found.append(handle);
             }
             return found;
           })
      .def("make_eager",
           [](Store& s) {
             s.journal->eager = true;
             std::vector<Ptr<Value>> found;
             for (const auto& [id, value] : s.journal->values) {
               if (!value->latent) continue;
               value->recipe = std::move(value->latent), value->touch();
               found.push_back(value->shared_from_this());
             }
             std::sort(found.begin(), found.end(), [](auto& a, auto& b) { return a->id < b->id; });
             return found;
           })
      .def("fetch",
           [](Store& s, Ptr<Value> value) {
             HANDLE_TH_ERRORS
             return fetch(s, value).object();
             END_HANDLE_TH_ERRORS_PYBIND
           })
      .def(
          "pack",
          [](Store& s, py::handle tensor, bool is_output) {
            return pack(s, tensor, is_output, true);
          },
          py::arg("tensor"), py::arg("is_output") = false)
      .def("hook",
           [](Ptr<Store> s) { return steal(PyCFunction_New(&kPackHook, capsule_of(s).ptr())); })
      .def("start",
           [](Ptr<Store> s, py::object mode, py::object hook) {
             s->mode = mode, s->own_hook = hook, s->open = true;
             set_current(capsule_of(s));
           })
      .def("stop", [](Store& s) {
        if (current_store() == &s) set_current(py::none());
        s.open = false, s.mode = s.own_hook = py::none();
      });
}

void bind_dial(py::module_& module) {
  Class<Counter>(module, "Counter").METHOD(Counter, read);
  py::class_<HostCounter, Counter, Ptr<HostCounter>>(module, "HostCounter")
      .def(py::init<>())
      .METHOD(HostCounter, counts);
  py::class_<DeviceCounter, Counter, Ptr<DeviceCounter>>(module, "DeviceCounter")
      .def(py::init([](py::handle device) {
        return new DeviceCounter(reinterpret_cast<THPDevice*>(device.ptr())->device);
      }));

  Class<Dial>(module, "Dial")
      .FIELD(Dial, counter)
      .FIELD(Dial, lasting)
      .FIELD(Dial, ceiling)
      .FIELD(Dial, in_backward)
      .READ(Dial, highest)
      .READ(Dial, held_then)
      .READ(Dial, during)
      .def_property_readonly("timeline", [](Dial& dial) { return dial.timeline.points; })
      .METHOD(Dial, begin_block)
      .METHOD(Dial, before_operator)
      .METHOD(Dial, before_function)
      .METHOD(Dial, after_function)
      .METHOD(Dial, end_forward)
      .METHOD(Dial, end_backward);
}

}  // namespace
}  // namespace retape

PYBIND11_MODULE(retape_engine, module) {
  using namespace retape;
  bind_graph(module);
  bind_store(module);
  bind_dial(module);
  module.attr("unpack") = steal(PyCFunction_New(&kUnpackHook, nullptr));
  module.def("configure", [](py::kwargs given) {
    if (!python) register_key();
    python = new Python{given["layout"],   given["op"],           given["buffer"],
                        given["entry"],    given["describe"],     given["parameter"],
                        given["tensor"],   given["module_call"],  given["push_mode"],
                        given["pop_mode"], given["is_checkpoint"]};
  });
}
