// The engine as a Python module. saved/store.py declares and explains all of it.

#include "bits.h"
#include "commands.h"
#include "regions.h"
#include "report.h"

namespace retape {
namespace {

// Python cannot make these objects or set their fields.
template <class T>
using Class = py::class_<T, Ptr<T>>;

// Turns the errors of torch's C++ into those that Python knows from torch.
void translate(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(error);
  } catch (const python_error&) {
    torch::translate_exception_to_python(error);
  }
}

c10::Storage storage_in(py::handle object) {
  return torch::createStorage(object.ptr());
}

std::vector<at::Tensor> tensors_in(py::iterable objects) {
  std::vector<at::Tensor> tensors;
  for (py::handle object : objects) tensors.push_back(unwrap(object));
  return tensors;
}

void bind_values(py::module_& module) {
  Class<Charge>(module, "Charge").def_readonly("nbytes", &Charge::nbytes);
  Class<Ambient>(module, "Ambient");
  Class<Model>(module, "Model");

  Class<Names>(module, "Names")
      .def_readonly("entries", &Names::entries)
      .def_property_readonly("source", [](Names& names) -> py::object {
        if (!names.source) return py::none();
        return py::make_tuple(names.source, names.source_layout->to_python());
      });

  Class<Entries>(module, "Entries")
      .def("__len__", [](Entries& entries) { return entries.size(); })
      .def("__iter__", [](Entries& entries) {
        py::list rows;
        for (const auto& entry : entries) rows.append(entry.to_python());
        return py::iter(rows);
      });

  Class<Value>(module, "Value")
      .def_readonly("id", &Value::id)
      .def_readonly("nbytes", &Value::nbytes)
      .def_readonly("recipe", &Value::recipe)
      .def_property_readonly("layout", [](Value& v) { return v.layout->to_python(); })
      .def_property_readonly("device", [](Value& v) { return wrap(v.device); })
      .def_property_readonly("origin", [](Value& v) { return python->origin(int(v.origin())); })
      .def_property_readonly("residence",
                             [](Value& v) {
                               const bool far = v.is_charged() && is_far(v);
                               return python->residence(int(far ? Residence::kFar : v.residence()));
                             })
      .def_property_readonly("storage", [](Value& v) { return v.live_storage().object(); })
      .def_property_readonly("packed", [](Value& v) { return or_none(v.packed); })
      .def_property_readonly("policy", [](Value& v) { return or_none(v.rule.policy); })
      .def_property_readonly("checksum", [](Value& v) { return or_none(v.check.checksum); })
      .def_property_readonly("producer", [](Value& v) { return or_none(v.label.producer); })
      .def_property_readonly("names", [](Value& v) { return v.names(); })
      .def_property_readonly("place",
                             [](Value& v) -> py::tuple {
                               const auto& record = v.label.record;
                               if (!record) return py::make_tuple(py::none(), py::tuple());
                               return py::make_tuple(or_none(record->module),
                                                     tagged_views(*record));
                             })
      .def_property_readonly("save_count",
                             [](Value& v) { return v.is_saved() ? v.saves.lock()->count : 0; })
      .def_property_readonly("position",
                             [](Value& v) { return v.is_saved() ? v.saves.lock()->position : -1; })
      .def_property_readonly("readers", &Value::live_readers)
      .def_property_readonly("is_mask", &Value::is_mask)
      .def_property_readonly("is_defined",
                             [](Value& v) { return v.contents != Contents::kUninitialised; })
      .def_property_readonly("is_inverted", &Value::is_inverted)
      .def_property_readonly("is_buffer_state",
                             [](Value& v) { return v.inverse.chain && v.inverse.chain->is_buffer; })
      .def_property_readonly("drifts", [](Value& v) { return v.inverse.drifts; })
      .def_property_readonly("chain_length", [](Value& v) { return v.inverse.longest; });

  Class<Recipe>(module, "Recipe")
      .def_readonly("name", &Recipe::name)
      .def_readonly("inverse", &Recipe::inverse)
      .def_property_readonly("action", [](Recipe& r) { return or_none(r.action); })
      .def_property_readonly("first_layout", [](Recipe& r) { return r.first_layout->to_python(); })
      .def_property_readonly("parents",
                             [](Recipe& r) { return Values(r.parents.begin(), r.parents.end()); });

  Class<Handle>(module, "Handle")
      .def_readonly("listener", &Handle::listener)
      .def_readonly("version", &Handle::version)
      .def_readonly("names", &Handle::names)
      .def_readonly("is_parameter", &Handle::is_parameter)
      .def_readonly("is_leaf", &Handle::is_leaf)
      .def_readonly("is_mask", &Handle::is_mask)
      .def_property_readonly("value", [](Handle& h) { return h.saves ? h.saves->value : nullptr; })
      .def_property_readonly("original",
                             [](Handle& h) {
                               return h.original && h.saves && !h.saves->frozen ? h.original->get()
                                                                                : py::none();
                             })
      .def_property_readonly("tensor", [](Handle& h) { return or_none(h.held_tensor()); })
      .def_property_readonly("packed", [](Handle& h) { return or_none(h.packed); })
      .def_property_readonly("notes", [](Handle& h) { return or_none(h.notes); })
      .def_property_readonly("module", [](Handle& h) { return or_none(h.module); })
      .def_property_readonly("producer", [](Handle& h) { return or_none(h.producer); })
      .def_property_readonly("device", [](Handle& h) { return wrap(h.device); })
      .def_property_readonly(
          "layout", [](Handle& h) { return h.layout ? h.layout->to_python() : py::none(); });
}

// The two hooks are bare C functions, because they run for every save.
PyObject* pack_hook(PyObject* self, PyObject* tensor) {
  HANDLE_TH_ERRORS
  auto* store = static_cast<Ptr<Store>*>(PyCapsule_GetPointer(self, nullptr));
  return pack(**store, tensor, false).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_hook(PyObject*, PyObject* packed) {
  HANDLE_TH_ERRORS
  return unpack(handle_in(packed)).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyMethodDef kPackHook{"pack", pack_hook, METH_O, nullptr};
PyMethodDef kUnpackHook{"unpack", unpack_hook, METH_O, nullptr};

py::tuple hooks_of(const Ptr<Store>& store) {
  py::object capsule = steal(PyCapsule_New(new Ptr<Store>(store), nullptr, [](PyObject* self) {
    delete static_cast<Ptr<Store>*>(PyCapsule_GetPointer(self, nullptr));
  }));
  return py::make_tuple(steal(PyCFunction_New(&kPackHook, capsule.ptr())),
                        steal(PyCFunction_New(&kUnpackHook, nullptr)));
}

// As C functions, its entry and exit cannot be cut short by Ctrl-C.
struct Scope {
  Ptr<Store> store;
  bool works;
  std::optional<Locked> locked;
  std::optional<Working> working;
};

void bind_queries(Class<Store>& store) {
  store.def_readonly("is_open", &Store::open)
      .def_readonly("is_busy", &Store::busy)
      .def_readonly("budget", &Store::budget)
      .def_readonly("in_use", &Store::in_use)
      .def_readonly("backward", &Store::backward)
      .def_readonly("differentiable", &Store::differentiable)
      .def_readonly("node", &Store::node)
      .def_property_readonly("held", [](Store& s) { return s.ledger->held; })
      .def_property_readonly("fingerprint", [](Store& s) { return s.ledger->fingerprint; })
      .def_property_readonly("first_id", [](Store& s) { return s.ledger->first_id; })
      .def_property_readonly("next_id", [](Store& s) { return s.ledger->next_id; })
      .def_property_readonly("in_plain_backward", &Store::in_plain_backward)
      .def_property_readonly("in_operator", [](Store&) { return in_progress != nullptr; })
      .def_property_readonly("forward_ops", [](Store& s) { return s.stats.forward_ops; })
      .def_property_readonly("replays", [](Store& s) { return s.stats.replays; })
      .def_property_readonly("replay_flops", [](Store& s) { return s.stats.replay_flops; })
      .def_property_readonly("replay_seconds", [](Store& s) { return s.stats.replay_seconds; })
      .def_property_readonly("peak", [](Store& s) { return s.stats.peak; })
      .def_property_readonly("timeline", [](Store& s) { return s.stats.timeline.points; })
      .def_property_readonly("latest_module", [](Store& s) { return or_none(s.latest_module); })
      .def_property_readonly("overwritten_save",
                             [](Store& s) { return or_none(s.overwritten_save); })
      .def("__len__", [](Store& s) { return s.ledger->values.size(); })
      .def("running_module", [](Store& s) { return or_none(running_module(s)); })
      .def("value", &Store::by_id)
      .def("evictable",
           [](Store& s, int64_t id) {
             auto value = s.by_id(id);
             return value && value->is_evictable() ? value : nullptr;
           })
      .def("is_spent",
           [](Store& s, Value& v) { return !v.is_saved() || v.saves.lock()->is_spent(s.backward); })
      .def("waiting_saves", [](Store&, Value& v) { return waiting_saves(v); })
      .def("tagged_source", [](Store&, Ptr<Value> v) { return tagged_source(v); })
      .def("checksum", [](Store& s, py::handle memory) { return s.checksum(Held::from(memory)); })
      .def("entries", &entries_of);
}

void bind_block(Class<Store>& store) {
  store.def("locked", [](Ptr<Store> s) { return new Scope{s, false}; })
      .def("working", [](Ptr<Store> s) { return new Scope{s, true}; })
      .def("hooks", &hooks_of)
      .def("set_options",
           [](Store& s, py::tuple o) {
             s.options = {o[0].cast<bool>(), o[1].cast<bool>(),       o[2].cast<bool>(),
                          o[3].cast<bool>(), o[4].cast<Ptr<Model>>(), o[5].cast<int64_t>()};
           })
      .def("set_budget", [](Store& s, double nbytes) { s.budget = nbytes; })
      .def("set_prefetching", [](Store& s, bool on) { s.prefetches = on; })
      .def("begin_block", &Store::begin_block)
      .def("open",
           [](Store& s, py::object hook, py::handle device) {
             open_block(s, hook,
                        device.is_none() ? std::nullopt : std::optional(unwrap_device(device)));
           })
      .def("close", &close_block)
      .def("end_epoch", &Store::end_epoch)
      .def("end_forward",
           [](Store& s) {
             end_forward(s);
             s.sample(s.ledger->held, false);
           })
      .def("end_backward", &end_backward)
      .def("start_watching", &start_watching)
      .def("stop_watching", &stop_watching)
      .def_property_readonly("uses_accelerator", [](Store& s) { return !s.streams.is_empty(); })
      .def("poll", [](Store& s) { s.poll(true); })
      .def("take_changes", &take_changes)
      .def("identify", [](Store& s, py::handle tensor) { return s.identify(unwrap(tensor)); })
      .def("pack", [](Store& s, py::handle tensor) { return pack(s, tensor, true); })
      .def("unpack", [](Store&, Ptr<Handle> handle) { return unpack(handle); })
      .def("hold_part", &hold_part)
      .def("before_update", [](Store& s, py::iterable ws) { before_update(s, tensors_in(ws)); });
}

void bind_keeping(Class<Store>& store) {
  store
      .def("tag", [](Store& s, py::handle t, py::str name, py::dict fields,
                     bool anchor) { return tag(s, unwrap(t), name, fields, anchor); })
      .def("assign", [](Store& s, Ptr<Value> v, int treatment,
                        py::object policy) { assign(v, Treatment(treatment), policy); })
      .def("settle_again",
           [](Store& s, Ptr<Value> v) {
             if (v->is_charged()) s.settle(v, false);
           })
      .def("mark_resolved",
           [](Store&, Value& v) {
             if (auto saves = v.saves.lock()) saves->waiting.clear();
           })
      .def("explain",
           [](Store&, Value& v, py::str reason) {
             if (v.label.record) v.label.record->reason = reason;
           })
      .def("fix",
           [](Store&, Value& v) {
             v.rule.fixed = true;
             v.mark_changed();
           })
      .def("drop", &Store::drop)
      .def("reserve", [](Store& s, int64_t n) { return std::make_shared<Charge>(s.ledger, n); })
      .def("replace_by_packed", &replace_by_packed)
      .def("forget_packed", &forget_packed)
      .def("hand_over", [](Store&, Ptr<Handle> h, py::object packed, py::object by,
                           int64_t nbytes) { hand_over(h, packed, by, nbytes); })
      .def("release_spare_roots", &release_spare_roots);
}

void bind_inverses(Class<Store>& store) {
  store.def("own", [](Store& s, py::handle t, Value& of) { return own(s, unwrap(t), of); })
      .def("keep_as_root", [](Store& s, py::handle t) { keep_as_root(s, unwrap(t)); })
      .def("seal", [](Store& s, Value& v,
                      py::handle memory) { v.check.checksum = s.checksum(Held::from(memory)); })
      .def("invert", &invert)
      .def("join_chain", &join_chain)
      .def("follow_state", [](Store& s, Ptr<Value> old, py::handle memory) {
        return follow_state(s, old, storage_in(memory));
      });
}

void bind_regions(Class<Store>& store) {
  store.def("before_call", &Store::before_call)
      .def("enter_region",
           [](Store& s, py::iterable arguments, std::optional<std::vector<int>> overwrites) {
             return enter_region(s, tensors_in(arguments), std::move(overwrites));
           })
      .def("leave_region", &leave_region)
      .def("claim_result",
           [](Store& s, py::handle t, int64_t first_id, py::str producer, py::str cause) {
             return claim_result(s, unwrap(t), first_id, producer, cause);
           })
      .def("record_region", &record_region)
      .def("protect_from_backward", &protect_from_backward);
}

void bind_limiter(py::module_& module, Class<Store>& store) {
  store.def("expect_peak", [](Store& s) { s.has_peak = true; })
      .def(
          "add_limiter",
          [](Store& s, py::handle object) {
            // Once an accelerator computes, a peak is about accelerators.
            std::erase_if(s.limiters, [](auto& limiter) { return limiter->device.is_cpu(); });
            s.limiters.push_back(std::make_shared<Limiter>(s, unwrap_device(object)));
            begin_stepping(s);
            return s.limiters.back();
          },
          py::keep_alive<0, 1>());

  Class<Limiter>(module, "Limiter")
      .def_readonly("highest", &Limiter::highest)
      .def_property_readonly("timeline", [](Limiter& l) { return l.timeline.points; })
      .def_property_readonly("shortfall",
                             [](Limiter& l) {
                               const auto& [nbytes, held, call, pass] = l.shortfall;
                               return py::make_tuple(held, call, pass);
                             })
      .def_property_readonly("has_moved", [](Limiter& l) { return l.pager.has_moved(); })
      .def_property_readonly("has_large", [](Limiter& l) { return !l.pager.is_empty(); })
      .def("move_out", [](Limiter& l, int64_t nbytes) { return l.move_out(nbytes); })
      .def("level", &Limiter::level)
      .def("measure", [](Limiter& l) { l.measure(); })
      .def("begin_block",
           [](Limiter& l, Ptr<Model> model, py::iterable others, bool is_new_step) {
             return begin_limiting(l, model.get(), tensors_in(others), is_new_step);
           })
      .def("add_lasting",
           [](Limiter& l, py::iterable tensors) { l.add_lasting(tensors_in(tensors)); })
      .def("start_measuring", &Limiter::start_measuring)
      .def("set_ceiling", &Limiter::set_ceiling)
      .def("set_moves", &Limiter::set_moves)
      .def("begin_call",
           [](Limiter& l, py::str name, py::iterable tensors, bool compiled) {
             begin_region(l, name, tensors_in(tensors), compiled);
           })
      .def("end_call", [](Limiter& l, py::iterable objects) {
        const auto tensors = tensors_in(objects);
        Results results;
        for (const auto& tensor : tensors)
          results.push_back(is_plain(tensor) ? storage_of(tensor) : nullptr);
        l.end_call(results);
      });
}

void bind_far_memory(py::module_& module) {
  Class<SwapFile>(module, "SwapFile").def_property_readonly("is_retired", &SwapFile::is_retired);
  module.def("new_swap_file",
             [](int descriptor) { return std::make_shared<SwapFile>(descriptor); });
  module.def("far_storage", [](py::handle block, py::handle device) {
    return Held(far_storage(unwrap(block), unwrap_device(device))).object();
  });
  module.def("far_bytes", [](py::handle memory) { return far_bytes(*Held::from(memory).impl); });
  module.def("traffic", [](py::handle device) {
    const auto& [out, back, prefetched] = Pager::of(unwrap_device(device)).traffic;
    return py::make_tuple(out, back, prefetched);
  });
  module.def("drop_copies",
             [](py::handle device) { Pager::of(unwrap_device(device)).drop_copies(); });
  module.def("fix_address", [](py::handle memory) {
    const Held storage = Held::from(memory);
    Pager& pager = Pager::of(storage.impl->device());
    if (!is_large(storage.impl)) return;
    const auto page = pager.track(storage.impl);
    page->fixed = page->is_exported = true;
    Pager::discard_copies(*page);
  });
}

void bind_dry_runs(py::module_& module) {
  using Counter = HostAllocator::Counter;
  py::class_<Counter>(module, "HostCounter").def("read", [](Counter& counter) {
    const auto [level, high] = counter.read();
    return py::make_tuple(level, high);
  });
  module.def("new_host_counter", [] { return std::make_unique<Counter>(); });
  module.def("set_dry_run", [](bool is_on) { is_dry_run = is_on; });
}

void bind_model(py::module_& module) {
  module.def("index_model", [](py::handle model) { return std::make_shared<Model>(model); });
  module.def("unusual_weights", [](const Model& model) {
    py::list found;
    std::vector<c10::Device> devices;
    for (const at::Tensor& weight : model.weights()) {
      const bool is_new =
          std::find(devices.begin(), devices.end(), weight.device()) == devices.end();
      if (is_new) devices.push_back(weight.device());
      if (is_new || !is_plain(weight)) found.append(wrap(weight));
    }
    return found;
  });
}

}  // namespace
}  // namespace retape

PYBIND11_MODULE(retape_engine, module) {
  using namespace retape;
  py::register_local_exception_translator(&translate);
  bind_values(module);
  bind_model(module);
  bind_far_memory(module);
  bind_dry_runs(module);
  py::class_<Scope>(module, "Scope")
      .def("__enter__",
           [](Scope& scope) {
             scope.locked.emplace(scope.store->lock);
             if (scope.works) scope.working.emplace(*scope.store);
           })
      .def("__exit__", [](Scope& scope, py::args) {
        scope.working.reset();
        scope.locked.reset();
      });
  Class<Store> store(module, "Store");
  module.def("new_store", [](py::handle listener, bool hashes_on_host) {
    return std::make_shared<Store>(listener, hashes_on_host);
  });
  bind_queries(store);
  bind_block(store);
  bind_keeping(store);
  bind_inverses(store);
  bind_regions(store);
  bind_limiter(module, store);
  module.def("copy_of", [](py::handle memory, size_t shift) {
    return Held(copy_of(storage_in(memory), shift)).object();
  });
  module.def("pack_bits", [](py::handle memory, int itemsize) {
    return wrap(pack_bits(storage_in(memory), itemsize));
  });
  module.def("unpack_bits", [](py::handle packed, int itemsize, int64_t count) {
    return Held(unpack_bits(unwrap(packed), itemsize, count)).object();
  });
  module.def("configure", [](py::kwargs given) {
    if (!python) register_key();
    python = new Python{
        given["layout"],       given["op"],          given["buffer"],        given["entry"],
        given["origin"],       given["residence"],   given["describe"],      given["parameter"],
        given["tensor"],       given["module_call"], given["is_checkpoint"], given["is_marked"],
        given["thread_count"], given["version"],     given["out_of_memory"]};
  });
}
