// Every call that the engine makes to the rest of the tape. `Listener` in saved/store.py declares
// the same methods, and says what each is for.
#pragma once

#include "graph.h"
#include "swap_file.h"

namespace retape {

class Listener {
 public:
  explicit Listener(py::handle object) : weak_(py::weakref(object)) {}

  py::object object() const { return weak_(); }
  bool is_alive() const { return !object().is_none(); }

  // In a forward pass.
  py::object saved(const Ptr<Handle>& handle) { return call("saved", handle); }
  void saved_special(const Ptr<Handle>& handle, bool managed) {
    call("saved_special", handle, managed);
  }
  void node_made(py::list results) { call("node_made", results); }
  void other_hooks(py::handle hook, bool delegates) { call("other_hooks", hook, delegates); }
  void side_stream_used() { call("side_stream_used"); }
  bool is_excluded(py::handle name) { return call("is_excluded", name).cast<bool>(); }
  std::vector<Ptr<Value>> prepare_update(py::handle op, py::list arguments, py::list written) {
    return call("prepare_update", op, arguments, written).cast<std::vector<Ptr<Value>>>();
  }
  void finish_update(py::handle result) { call("finish_update", result); }
  py::object apply_rules(const Ptr<Value>& value) { return call("apply_rules", value); }
  bool pack_value(const Ptr<Value>& value, py::handle info) {
    return call("pack_value", value, info).cast<bool>();
  }

  // When memory is short.
  void enforce_budget() { call("enforce_budget"); }
  void make_room() { call("make_room"); }
  void device_used(c10::Device device) { call("device_used", wrap(device)); }
  bool free(c10::Device device, int64_t nbytes, bool only_if_cheap) {
    return call("free", wrap(device), nbytes, only_if_cheap).cast<bool>();
  }
  void ran_out(c10::Device device, int64_t nbytes) { call("ran_out", wrap(device), nbytes); }
  bool free_by_any_means(c10::Device device, int64_t nbytes) {
    return call("free_by_any_means", wrap(device), nbytes).cast<bool>();
  }
  void trim_heap(int64_t coming) { call("trim_heap", coming); }

  // Far memory.
  Ptr<SwapFile> swap_file() { return call("swap_file").cast<Ptr<SwapFile>>(); }
  at::Tensor host_block(c10::Device device, int64_t nbytes) {
    const py::object block = call("host_block", wrap(device), nbytes);
    return block.is_none() ? at::Tensor() : unwrap(block);
  }
  void cannot_move(const char* reason) { call("cannot_move", reason); }
  void moved(c10::Device device) { call("moved", wrap(device)); }

  // In a backward pass.
  void begin_backward() { call("begin_backward"); }
  void prefetch(int64_t position) { call("prefetch", position); }
  Held unpack_value(const Ptr<Value>& value) { return Held::from(call("unpack_value", value)); }
  py::object unpack_save(const Ptr<Handle>& handle) { return call("unpack_save", handle); }

  // Checks.
  py::object device_checksum(const Held& storage) {
    return call("device_checksum", storage.object());
  }
  void compare(const Ptr<Value>& value, py::handle found, py::handle expected) {
    call("compare", value, found, expected);
  }
  void finish_checks() { call("finish_checks"); }
  void refuse(const char* reason, const Ptr<Value>& value) { call("refuse", reason, value); }
  void refuse_written(const Ptr<Handle>& handle, int64_t version) {
    call("refuse_written", handle, version);
  }
  void explain(const Ptr<Handle>& handle, py::handle error) { call("explain", handle, error); }

 private:
  template <class... Arguments>
  py::object call(const char* method, Arguments&&... arguments) {
    return object().attr(method)(std::forward<Arguments>(arguments)...);
  }

  py::object weak_;
};

}  // namespace retape
