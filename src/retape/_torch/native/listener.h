// The only way from the engine up to the rest of the tape. `Listener` in saved/store declares each
// method that may be called, and a test compares that list with the calls in these files.
//
// Any call may raise, run the collector, or give the store further commands. So the caller holds a
// reference to each value that it uses afterwards.
#pragma once

#include "tensors.h"

namespace retape {

class Listener {
 public:
  // The reference is weak, because the listener owns the store.
  explicit Listener(py::handle object) : weak_(py::weakref(object)) {}

  // Return the listener, or None if it is gone.
  py::object object() const { return weak_(); }

  template <class Result = py::object, class... Arguments>
  Result call(const char* method, Arguments&&... arguments) const {
    return object().attr(method)(std::forward<Arguments>(arguments)...).template cast<Result>();
  }

 private:
  py::object weak_;
};

}  // namespace retape
