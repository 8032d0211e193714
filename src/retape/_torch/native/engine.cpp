// The engine as a Python module. saved/store declares and explains all of it.
//
// Python can make none of these objects and set none of their fields. A binding only converts: what
// takes more than a line or two is a function in commands.h, regions.h or report.h.

#include "bits.h"
#include "commands.h"
#include "regions.h"
#include "report.h"

namespace retape {
namespace {

template <class T>
using Class = py::class_<T, Ptr<T>>;

// Return a getter for a field that may be an empty object, which Python sees as None.
template <class T>
auto nullable(py::object T::* field) {
  return [field](const T& self) { return or_none(self.*field); };
}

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

py::object residence_of(const Value& value) {
  const bool has_moved = value.is_charged() && is_far(value);
  return python->residence(int(has_moved ? Residence::kFar : value.residence()));
}

py::tuple place_of(const Value& value) {
  const auto& record = value.label.record;
  if (!record) return py::make_tuple(py::none(), py::tuple());
  return py::make_tuple(or_none(record->module), tagged_views(*record));
}

py::object storage_object(const Value& value) {
  const StorageRef storage = value.live_storage();
  return storage ? py::cast(storage.storage()) : py::none();
}

py::object original_of(const Handle& handle) {
  const bool is_current = handle.original && handle.saves && !handle.saves->frozen;
  return is_current ? handle.original->get() : py::none();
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
      .def_readonly("device", &Value::device)
      .def_readonly("recipe", &Value::recipe)
      .def_property_readonly("layout", [](Value& v) { return v.layout->to_python(); })
      .def_property_readonly("origin", [](Value& v) { return python->origin(int(v.origin())); })
      .def_property_readonly("residence", &residence_of)
      .def_property_readonly("storage", &storage_object)
      .def_property_readonly("packed", nullable(&Value::packed))
      .def_property_readonly("policy", [](Value& v) { return or_none(v.rule.policy); })
      .def_property_readonly("checksum", [](Value& v) { return or_none(v.check.checksum); })
      .def_property_readonly("producer", [](Value& v) { return or_none(v.label.producer); })
      .def_property_readonly("names", [](Value& v) { return v.names(); })
      .def_property_readonly("place", &place_of)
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
      .def_property_readonly("action", nullable(&Recipe::action))
      .def_property_readonly("first_layout", [](Recipe& r) { return r.first_layout->to_python(); })
      .def_property_readonly("parents",
                             [](Recipe& r) { return Values(r.parents.begin(), r.parents.end()); });

  Class<Handle>(module, "Handle")
      .def_readonly("listener", &Handle::listener)
      .def_readonly("version", &Handle::version)
      .def_readonly("device", &Handle::device)
      .def_readonly("names", &Handle::names)
      .def_readonly("is_parameter", &Handle::is_parameter)
      .def_readonly("is_leaf", &Handle::is_leaf)
      .def_readonly("is_mask", &Handle::is_mask)
      .def_property_readonly("value", [](Handle& h) { return h.saves ? h.saves->value : nullptr; })
      .def_property_readonly("original", &original_of)
      .def_property_readonly("tensor", [](Handle& h) { return or_none(h.held_tensor()); })
      .def_property_readonly("packed", nullable(&Handle::packed))
      .def_property_readonly("notes", nullable(&Handle::notes))
      .def_property_readonly("module", nullable(&Handle::module))
      .def_property_readonly("producer", nullable(&Handle::producer))
      .def_property_readonly(
          "layout", [](Handle& h) { return h.layout ? h.layout->to_python() : py::none(); });
}

// The two hooks are bare C functions, because they run for every save.
PyObject* pack_hook(PyObject* store, PyObject* tensor) {
  HANDLE_TH_ERRORS
  return pack(*in_capsule<Ptr<Store>>(store), tensor, /*for_python=*/false).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_hook(PyObject*, PyObject* packed) {
  HANDLE_TH_ERRORS
  const auto handle = PyCapsule_CheckExact(packed) ? in_capsule<Ptr<Handle>>(packed)
                                                   : py::handle(packed).cast<Ptr<Handle>>();
  return unpack(handle).release().ptr();
  END_HANDLE_TH_ERRORS
}

py::tuple hooks_of(const Ptr<Store>& store) {
  static PyMethodDef pack{"pack", pack_hook, METH_O, nullptr};
  static PyMethodDef unpack{"unpack", unpack_hook, METH_O, nullptr};
  return py::make_tuple(steal(PyCFunction_New(&pack, capsule_of(store).ptr())),
                        steal(PyCFunction_New(&unpack, nullptr)));
}

// The context manager of `locked()` and `working()`. Ctrl-C cannot cut a C function short.
struct Scope {
  Ptr<Store> store;
  bool works;
  std::optional<Locked> locked;
  std::optional<Working> working;

  void enter() {
    locked.emplace(store->lock);
    if (works) working.emplace(*store);
  }

  void exit(py::args) {
    working.reset();
    locked.reset();
  }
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
      .def_property_readonly("in_operator", [](Store&) { return operator_in_progress != nullptr; })
      .def_property_readonly("uses_accelerator", [](Store& s) { return !s.streams.is_empty(); })
      .def_property_readonly("forward_ops", [](Store& s) { return s.stats.forward_ops; })
      .def_property_readonly("replays", [](Store& s) { return s.stats.replays; })
      .def_property_readonly("replay_flops", [](Store& s) { return s.stats.replay_flops; })
      .def_property_readonly("replay_seconds", [](Store& s) { return s.stats.replay_seconds; })
      .def_property_readonly("peak", [](Store& s) { return s.stats.peak; })
      .def_property_readonly("timeline", [](Store& s) { return s.stats.timeline.points; })
      .def_property_readonly("latest_module", nullable(&Store::latest_module))
      .def_property_readonly("overwritten_save", nullable(&Store::overwritten_save))
      .def("__len__", [](Store& s) { return s.ledger->values.size(); })
      .def("running_module", [](Store& s) { return or_none(running_module(s)); })
      .def("value", &Store::by_id)
      .def("evictable", &evictable)
      .def("identify", &Store::identify)
      .def("is_spent",
           [](Store& s, Value& v) { return !v.is_saved() || v.saves.lock()->is_spent(s.backward); })
      .def("waiting_saves", &waiting_saves)
      .def("tagged_source", &tagged_source)
      .def("checksum", [](Store& s, c10::Storage data) { return s.checksum(StorageRef(data)); })
      .def("take_changes", &take_changes)
      .def("entries", &entries_of);
}

void bind_commands(Class<Store>& store) {
  // Blocks and passes.
  store.def("locked", [](Ptr<Store> s) { return new Scope{s, false}; })
      .def("working", [](Ptr<Store> s) { return new Scope{s, true}; })
      .def("hooks", &hooks_of)
      .def("pack", [](Store& s, py::handle tensor) { return pack(s, tensor, /*for_python=*/true); })
      .def("unpack", [](Store&, Ptr<Handle> handle) { return unpack(handle); })
      .def("hold_part", &hold_part)
      .def("set_options", &set_options)
      .def("begin_block", &Store::begin_block)
      .def("open", &open_block)
      .def("close", &close_block)
      .def("start_watching", &start_watching)
      .def("stop_watching", &stop_watching)
      .def("end_epoch", &Store::end_epoch)
      .def("end_forward", &end_forward)
      .def("end_backward", &end_backward)
      .def("poll", [](Store& s) { s.poll(/*everything=*/true); })
      .def("before_update", &before_update);

  // Rules, limits and packing.
  store.def("tag", &tag)
      .def("assign", &assign)
      .def("mark_resolved", &mark_resolved)
      .def("settle_again", &settle_again)
      .def("explain", &explain)
      .def("set_budget", [](Store& s, double nbytes) { s.budget = nbytes; })
      .def("set_prefetching", [](Store& s, bool on) { s.prefetches = on; })
      .def("expect_peak", [](Store& s) { s.has_peak = true; })
      .def("add_limiter", &add_limiter, py::keep_alive<0, 1>())
      .def("reserve", [](Store& s, int64_t n) { return std::make_shared<Charge>(s.ledger, n); })
      .def("fix", [](Store&, Value& v) { v.fix(); })
      .def("drop", &Store::drop)
      .def("replace_by_packed", &replace_by_packed)
      .def("forget_packed", &forget_packed)
      .def("hand_over", &hand_over)
      .def("release_spare_roots", &release_spare_roots);

  // Inverses.
  store.def("own", &own)
      .def("keep_as_root", &keep_as_root)
      .def("seal", &seal)
      .def("invert", &invert)
      .def("join_chain", &join_chain)
      .def("follow_state", &follow_state);

  // Regions.
  store.def("before_call", &Store::before_call)
      .def("enter_region", &enter_region)
      .def("leave_region", &leave_region)
      .def("claim_result", &claim_result)
      .def("record_region", &record_region)
      .def("protect_from_backward", &protect_from_backward);
}

void bind_limits(py::module_& module) {
  Class<Limiter>(module, "Limiter")
      .def_readonly("highest", &Limiter::highest)
      .def_property_readonly("timeline", [](Limiter& l) { return l.timeline.points; })
      .def_property_readonly("shortfall", &Limiter::shortfall)
      .def_property_readonly("has_moved", [](Limiter& l) { return l.pager.has_moved(); })
      .def_property_readonly("has_large", [](Limiter& l) { return !l.pager.is_empty(); })
      .def("move_out", [](Limiter& l, int64_t nbytes) { return l.move_out(nbytes); })
      .def("level", &Limiter::level)
      .def("measure", [](Limiter& l) { l.measure(); })
      .def("begin_block", &begin_limiting)
      .def("add_lasting", [](Limiter& l, py::iterable items) { l.add_lasting(tensors_in(items)); })
      .def("start_measuring", &Limiter::start_measuring)
      .def("set_ceiling", &Limiter::set_ceiling)
      .def("set_moves", &Limiter::set_moves)
      .def("begin_call", &begin_region)
      .def("end_call", &end_region);

  using Counter = HostAllocator::Counter;
  py::class_<Counter>(module, "HostCounter").def("read", [](Counter& counter) {
    const auto [level, high] = counter.read();
    return py::make_tuple(level, high);
  });
  module.def("new_host_counter", [] { return std::make_unique<Counter>(); });
  module.def("set_dry_run", [](bool is_on) { is_dry_run = is_on; });
}

void bind_far_memory(py::module_& module) {
  Class<SwapFile>(module, "SwapFile").def_property_readonly("is_retired", &SwapFile::is_retired);
  module.def("new_swap_file", [](int file) { return std::make_shared<SwapFile>(file); });
  module.def("far_storage", &far_storage);
  module.def("far_bytes",
             [](c10::Storage data) { return far_bytes(*data.unsafeGetStorageImpl()); });
  module.def("drop_copies", [](c10::Device device) { Pager::of(device).drop_copies(); });
  module.def("traffic", [](c10::Device device) {
    const auto& [out, back, prefetched] = Pager::of(device).traffic;
    return py::make_tuple(out, back, prefetched);
  });
  module.def("fix_address", [](c10::Storage data) {
    Pager::of(data.device()).fix_address(data.unsafeGetStorageImpl());
  });
}

}  // namespace
}  // namespace retape

PYBIND11_MODULE(retape_engine, module) {
  using namespace retape;
  py::register_local_exception_translator(&translate);
  bind_values(module);
  bind_limits(module);
  bind_far_memory(module);
  py::class_<Scope>(module, "Scope").def("__enter__", &Scope::enter).def("__exit__", &Scope::exit);
  Class<Store> store(module, "Store");
  bind_queries(store);
  bind_commands(store);
  module.def("new_store", [](py::handle listener, bool hashes_on_host) {
    return std::make_shared<Store>(listener, hashes_on_host);
  });
  module.def("index_model", [](py::handle model) { return std::make_shared<Model>(model); });
  module.def("unusual_weights", [](const Model& model) { return model.unusual_weights(); });
  module.def("copy_of", &shifted_copy);
  module.def("pack_bits", &pack_bits);
  module.def("unpack_bits", &unpack_bits);
  module.def("configure", [](py::kwargs given) {
    if (!python) register_key();
    python = new Python{
        given["layout"],       given["op"],          given["buffer"],        given["entry"],
        given["origin"],       given["residence"],   given["describe"],      given["parameter"],
        given["tensor"],       given["module_call"], given["is_checkpoint"], given["is_marked"],
        given["thread_count"], given["version"],     given["out_of_memory"]};
  });
}
