// The edits to an autograd graph that Python cannot make. Policy stays in retape/graph.
//
// Nodes are held by std::shared_ptr in older versions of torch and by c10::intrusive_ptr in newer
// ones, so the pointer type is taken from Edge and never spelled out.

#include <torch/csrc/python_headers.h>

#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <typeinfo>
#include <unordered_map>
#include <unordered_set>

namespace {

namespace py = pybind11;
using namespace torch::autograd;
using NodePtr = decltype(Edge::function);

template <class T, class Ptr = NodePtr>
Ptr make_node() {
  if constexpr (std::is_same_v<Ptr, std::shared_ptr<Node>>) {
    return std::make_shared<T>();
  } else {
    return c10::make_intrusive<T>();
  }
}

template <class Ptr>
NodePtr owning(const Ptr& pointer) {
  if constexpr (std::is_same_v<Ptr, NodePtr>) {
    return pointer;
  } else {
    return pointer.lock();
  }
}

// THPFunction_Check needs a symbol that not every version of torch exports.
bool is_python_function(py::handle object) {
  return py::isinstance(object, py::module_::import("torch._C").attr("_FunctionBase"));
}

NodePtr node_of(py::handle object) {
  NodePtr node;
  if (THPCppFunction_Check(object.ptr())) {
    node = reinterpret_cast<THPCppFunction*>(object.ptr())->cdata;
  } else if (is_python_function(object)) {
    node = owning(reinterpret_cast<THPFunction*>(object.ptr())->cdata);
  }
  if (!node) {
    throw py::type_error("expected a live autograd node");
  }
  return node;
}

const at::Tensor& tensor_of(py::handle object) {
  if (!THPVariable_Check(object.ptr())) {
    throw py::type_error("expected a tensor");
  }
  return THPVariable_Unpack(object.ptr());
}

// The grad_fn of a cut tensor.
struct Stub : Node {
  std::string name() const override { return "CutBackward"; }
  variable_list apply(variable_list&&) override { return variable_list(num_outputs()); }
};

// A node's edges, while they are taken out.
struct Edges {
  edge_list list;
};

// The list keeps its length, which the engine compares with the number of gradients.
Edges take_edges(Node& node) {
  Edges taken{edge_list(node.num_outputs())};
  taken.list.swap(node.next_edges());
  return taken;
}

// An emptied node must not evaluate its formulas, so it runs with no edges at all.
struct BeforeEmptied : FunctionPreHook {
  explicit BeforeEmptied(Node* node) : node(node) {}
  variable_list operator()(const variable_list& grads) override {
    take_edges(*node);
    // Saved lists have a "freed" flag of their own, which every backward sets again.
    if (auto* index = dynamic_cast<generated::IndexBackward0*>(node)) {
      index->indices_released_ = false;
    } else if (auto* put = dynamic_cast<generated::IndexPutBackward0*>(node)) {
      put->indices_released_ = false;
    } else if (auto* impl = dynamic_cast<generated::IndexPutImplBackward0*>(node)) {
      impl->indices_released_ = false;
    }
    return grads;
  }
  Node* node;  // Owns this hook.
};

// Restores the one edge that the engine counted when it planned this backward.
struct AfterEmptied : FunctionPostHook {
  AfterEmptied(Node* node, NodePtr next) : node(node), next(std::move(next)) {}
  variable_list operator()(const variable_list& outputs, const variable_list&) override {
    node->next_edges()[0] = Edge(next, 0);
    return variable_list(outputs.size());
  }
  Node* node;
  NodePtr next;
};

// Replaces the autograd state of `tensor` by one that is no view and sits on `edge`.
void reseat(const at::Tensor& tensor, Edge edge) {
  auto* old = impl::get_autograd_meta(tensor);
  auto meta = std::make_unique<AutogradMeta>(nullptr, false, std::move(edge));
  meta->grad_ = std::move(old->grad_);
  meta->fw_grad_ = std::move(old->fw_grad_);
  meta->retains_grad_ = old->retains_grad_ && old->grad_fn_ == meta->grad_fn_;
  tensor.unsafeGetTensorImpl()->set_autograd_meta(std::move(meta));
}

// One walk of a graph that finds its leaves and saved tensors. See graph/weights.py.
class Sweep {
 public:
  // The sequence number of the next node when a copy was taken, the weight's version, the copy.
  using Earlier = std::tuple<uint64_t, int64_t, at::Tensor>;

  Sweep(py::list starts, py::list stops, py::function slots_of) : slots_of_(std::move(slots_of)) {
    std::unordered_set<Node*> seen;
    std::vector<NodePtr> stack;
    auto visit = [&](const NodePtr& node) {
      // A node with one owner is reached only once.
      if (node && (node.use_count() == 1 || seen.insert(node.get()).second)) {
        stack.push_back(node);
      }
    };
    for (auto stop : stops) {
      seen.insert(node_of(stop).get());
    }
    for (auto start : starts) {
      visit(node_of(start));
    }
    while (!stack.empty()) {
      NodePtr node = std::move(stack.back());
      stack.pop_back();
      for (const auto& edge : node->next_edges()) {
        visit(edge.function);
      }
      collect(node);
    }
  }

  // Points each save of a storage in `weights` at the copy that has the value it was saved with.
  void move(const std::unordered_map<uintptr_t, std::vector<Earlier>>& weights, py::function copy) {
    bool tracing = at::SavedTensorDefaultHooks::set_tracing(true);  // Keeps pack hooks away.
    auto restore = c10::make_scope_exit([=] { at::SavedTensorDefaultHooks::set_tracing(tracing); });
    std::unordered_map<uintptr_t, at::Tensor> current;
    for (auto& [node, slot, data] : saves_) {
      if (!data.has_storage() || data.is_nested() || data.key_set().has(c10::DispatchKey::Python)) {
        const at::TensorBase& base = data.is_view() ? data._base() : data;
        auto saved = base.is_leaf() && base.requires_grad() ? unpack(node, slot) : at::Tensor();
        if (saved.defined()) {
          replace(node, slot, saved, data.detach().clone());
        }
        continue;
      }
      auto key = reinterpret_cast<uintptr_t>(data.storage().unsafeGetStorageImpl());
      auto found = weights.find(key);
      if (found == weights.end()) {
        continue;
      }
      at::Tensor memory, saved = unpack(node, slot);
      for (const auto& [boundary, version, earlier] : found->second) {
        if (node->sequence_nr() < boundary) {
          if (!saved.defined()) {  // It is intact if it was so when the copy was taken.
            auto counter = impl::version_counter(data);
            auto now = counter.current_version();
            counter.set_version(version);
            saved = unpack(node, slot);
            counter.set_version(now);
          }
          memory = earlier;
          break;
        }
      }
      if (!saved.defined() || (memory.defined() && memory.nbytes() != data.storage().nbytes())) {
        continue;  // Backward will report the write.
      }
      if (!memory.defined()) {
        if (!current.count(key)) {
          current[key] = copy(data).cast<at::Tensor>();
        }
        memory = current[key];
      }
      auto view = data.tensor_data();
      view.unsafeGetTensorImpl()->set_storage_keep_dtype(memory.storage());
      view.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
      replace(node, slot, saved, view);
    }
    saves_.clear();
  }

  std::vector<at::Tensor> leaves;
  bool opaque = false;  // Whether any node may hold weights that `move` cannot see.

 private:
  void collect(const NodePtr& node) {
    // torch lists a node's saved tensors only through Python, which is slow. Unless they are in a
    // list they are plain members, so their offsets are the same for every node of a type.
    static std::unordered_map<const std::type_info*, std::vector<std::ptrdiff_t>> offsets;
    auto* address = reinterpret_cast<char*>(node.get());
    if (auto known = offsets.find(&typeid(*node)); known != offsets.end()) {
      for (auto offset : known->second) {
        note(node, reinterpret_cast<SavedVariable*>(address + offset));
      }
    } else if (auto* accumulator = dynamic_cast<AccumulateGrad*>(node.get())) {
      leaves.push_back(accumulator->variable);
    } else if (auto* slices = dynamic_cast<CopySlices*>(node.get())) {
      if (slices->fn) {
        collect(slices->fn);
      }
    } else {
      auto object = py::reinterpret_steal<py::object>(functionToPyObject(node));
      auto [slots, are_members, hides] = slots_of_(object).cast<std::tuple<py::list, bool, bool>>();
      opaque |= hides;
      std::vector<std::ptrdiff_t> found;
      for (auto slot : slots) {
        note(node, slot.cast<SavedVariable*>());
        found.push_back(reinterpret_cast<char*>(slot.cast<SavedVariable*>()) - address);
      }
      if (are_members) {
        offsets[&typeid(*node)] = std::move(found);
      }
    }
  }

  void note(const NodePtr& node, SavedVariable* slot) {
    auto data = slot->get_raw_data();
    opaque |= !data;
    if (!data || !data->defined()) {
      return;
    }
    bool is_activation = !data->is_view() && !data->is_leaf();
    if (!is_activation) {
      saves_.emplace_back(node, slot, std::move(*data));
    }
  }

  // Returns an undefined tensor if the save fails autograd's check for writes.
  static at::Tensor unpack(const NodePtr& node, SavedVariable* slot) {
    try {
      return slot->unpack(node);
    } catch (const std::exception&) {
      return {};
    }
  }

  // The copy takes the saved tensor's place in the graph, for the sake of second derivatives.
  static void replace(const NodePtr& node, SavedVariable* slot, const at::Tensor& saved,
                      at::Tensor copy) {
    Edge edge = impl::gradient_edge(saved);
    bool is_output = edge.function == node;
    *slot = SavedVariable(edge.is_valid() ? make_variable(copy, edge) : copy, is_output);
  }

  py::function slots_of_;
  std::vector<std::tuple<NodePtr, SavedVariable*, at::Tensor>> saves_;
};

}  // namespace

PYBIND11_MODULE(retape_edges, m) {
  py::type::of<SavedVariable>();  // Fails the import if this compiler's ABI is not torch's.

  py::class_<Edges>(m, "Edges", py::module_local());

  py::class_<Sweep>(m, "Sweep", py::module_local())
      .def(py::init<py::list, py::list, py::function>())
      .def("move", &Sweep::move)
      .def_readonly("leaves", &Sweep::leaves)
      .def_readonly("opaque", &Sweep::opaque);

  m.def("take_edges", [](py::handle node) { return take_edges(*node_of(node)); });

  // In older versions of torch, a Python Function's `ctx` does not keep its node alive.
  m.def("hold", [](py::handle node) { return Edges{{Edge(node_of(node), 0)}}; });

  m.def("restore_edges",
        [](py::handle node, const Edges& edges) { node_of(node)->next_edges() = edges.list; });

  // Points one edge at a stub.
  m.def("redirect", [](py::handle object, size_t index, py::handle stub) {
    auto node = node_of(object);
    node->next_edges().at(index) = Edge(node_of(stub), 0);
    auto* slices = dynamic_cast<CopySlices*>(node.get());
    if (slices && slices->fn && index > 0) {  // It asserts that the op it wraps agrees.
      slices->fn->next_edges().at(index) = node->next_edge(index);
    }
  });

  m.def("differentiable_outputs", [](py::handle object) {
    auto node = node_of(object);
    size_t count = 0;
    for (size_t i = 0; i < node->num_inputs(); ++i) {
      count += !node->input_metadata(i).was_default_constructed();
    }
    return count;
  });

  // Gives `tensor` a stub for its grad_fn, with an edge to each of `leaves`.
  m.def("seat_on_stub", [](py::handle object, const std::vector<py::object>& leaves) {
    const auto& tensor = tensor_of(object);
    auto old = impl::gradient_edge(tensor);
    old.function->retains_grad_hooks().erase(old.input_nr);
    auto stub = make_node<Stub>();
    stub->add_input_metadata(tensor);
    for (const auto& leaf : leaves) {
      stub->add_next_edge(Edge(node_of(leaf), 0));
    }
    reseat(tensor, Edge(std::move(stub), 0));
  });

  m.def("forget_base", [](py::handle object) {
    const auto& tensor = tensor_of(object);
    reseat(tensor, impl::gradient_edge(tensor));
  });

  // Unlike a freed saved tensor, a blank one unpacks without error. No hook is called.
  m.def("blank", [](py::handle object) {
    auto& saved = object.cast<SavedVariable&>();
    SavedVariable dropped = std::move(saved);
    saved = SavedVariable();
  });

  // Drops what a node holds, other than through its `_raw_saved_*` attributes.
  m.def("empty", [](py::handle object) {
    auto node = node_of(object);
    if (is_python_function(object) || dynamic_cast<CopySlices*>(node.get())) {
      node->release_variables();
    }
    node->tensor_pre_hooks().clear();
    node->retains_grad_hooks().clear();
    node->pre_hooks().clear();
    node->post_hooks().clear();
    take_edges(*node);
  });

  // Lets an emptied node be run. With a `stub`, the engine finds a path from one to the other.
  m.def("seal", [](py::handle object, py::handle stub) {
    auto node = node_of(object);
    node->add_pre_hook(std::make_unique<BeforeEmptied>(node.get()));
    if (!stub.is_none() && node->num_outputs() > 0) {
      node->next_edges()[0] = Edge(node_of(stub), 0);
      node->add_post_hook(std::make_unique<AfterEmptied>(node.get(), node_of(stub)));
    }
  });
}
