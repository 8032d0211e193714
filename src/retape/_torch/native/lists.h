// Operators over lists of tensors, as in optimizers and clipping, take a whole model in one call.
// Each tensor is computed by itself, so running a few at a time gives the same bits.
#pragma once

#include "limits.h"
#include "operators.h"

namespace retape {

// Return the places at which to cut the lists of a call, or none if it fits as it is.
inline std::vector<size_t> cuts_for(Limiter& limiter, const Operator& op, Arguments arguments) {
  constexpr int64_t kPiecesPerCeiling = 16;
  std::vector<int64_t> sizes(arguments[0].toListRef().size());
  const size_t count = sizes.size();
  int64_t needed = 0;
  bool separable = true;
  each_tensor(arguments, [&](const at::Tensor& tensor, int argument, int item) {
    // One odd tensor sends the whole list to another kernel, which may round otherwise.
    separable &= !(c10::GradMode::is_enabled() && tensor.requires_grad());
    if (item < 0) return;
    separable &= arguments[argument].toListRef().size() == count;
    if (!separable) return;
    const at::Tensor first = arguments[argument].toListRef()[0].toTensor();
    separable &= is_plain(tensor) && (tensor.is_cpu() || (tensor.is_non_overlapping_and_dense() &&
                                                          tensor.dtype() == first.dtype()));
    if (!separable) return;
    const int64_t result = op.writes.empty() && !argument ? tensor.nbytes() : 0;
    sizes[item] += tensor.nbytes() + result;
    needed += far_bytes(*storage_of(tensor)) + result;
  });
  std::vector<size_t> cuts;
  if (!separable || limiter.level() + needed <= limiter.ceiling()) return cuts;
  int64_t piece = 0;
  for (size_t i = 0; i < count; ++i) {
    if (piece && piece + sizes[i] > limiter.ceiling() / kPiecesPerCeiling) {
      cuts.push_back(i);
      piece = 0;
    }
    piece += sizes[i];
  }
  return cuts;
}

// Replace the arguments on `stack` by the results of `call` on each piece of their lists.
template <class Call>
void run_in_pieces(const Operator& op, torch::jit::Stack& stack, std::vector<size_t> cuts,
                   Call call) {
  const torch::jit::Stack arguments = torch::jit::pop(stack, op.schema.arguments().size());
  const int scalars = op.place_of("scalars");
  cuts.push_back(arguments[0].toListRef().size());
  torch::jit::Stack results;
  size_t begin = 0;
  for (size_t end : cuts) {
    torch::jit::Stack piece = arguments;
    for (c10::IValue& argument : piece) {
      if (!argument.isList() || argument.toListRef().empty()) continue;
      c10::impl::GenericList part(argument.toList().elementType());
      for (size_t i = begin; i < end; ++i) part.push_back(argument.toListRef()[i]);
      argument = std::move(part);
    }
    if (scalars >= 0 && piece[scalars].isTensor()) {
      piece[scalars] = piece[scalars].toTensor().slice(0, begin, end);
    }
    call(piece);
    for (size_t i = 0; begin && i < piece.size(); ++i)
      results[i].toList().append(piece[i].toList());
    if (!begin) results = std::move(piece);
    begin = end;
  }
  std::move(results.begin(), results.end(), std::back_inserter(stack));
}

}  // namespace retape
