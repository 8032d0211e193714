// The edits to an autograd graph that Python cannot make. Policy stays in retape/graph.
//
// Nodes are held by std::shared_ptr in older versions of torch and by c10::intrusive_ptr in newer
// ones, so the pointer type is taken from Edge and never spelled out.

#include <torch/csrc/python_headers.h>

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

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

NodePtr node_of(py::handle object) {
  NodePtr node;
  if (THPCppFunction_Check(object.ptr())) {
    node = reinterpret_cast<THPCppFunction*>(object.ptr())->cdata;
  } else if (THPFunction_Check(object.ptr())) {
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
  std::string name() const override {
    return "CutBackward";
  }
  variable_list apply(variable_list&&) override {
    return variable_list(num_outputs());
  }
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

}  // namespace

PYBIND11_MODULE(retape_edges, m) {
  py::class_<Edges>(m, "Edges", py::module_local());

  m.def("take_edges", [](py::handle node) { return take_edges(*node_of(node)); });

  m.def("restore_edges", [](py::handle node, const Edges& edges) {
    node_of(node)->next_edges() = edges.list;
  });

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
    if (THPFunction_Check(object.ptr()) || dynamic_cast<CopySlices*>(node.get())) {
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
