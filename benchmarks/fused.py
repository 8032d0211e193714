"""Functions that treat their arguments as Liger's Triton kernels do, in plain PyTorch.

Their writes go through a pointer, so no version counter and no dispatcher sees them.
"""

import ctypes
import types

import torch
import torch.nn.functional as F

import retape


def overwrite(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if target.is_cpu:
        ctypes.memmove(target.data_ptr(), (dense := source.contiguous()).data_ptr(), dense.nbytes)
    else:
        target.data.copy_(source)
    return target


@retape.repeatable
class Norm(torch.autograd.Function):
    """Its backward writes the input's gradient over the incoming one."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return x * scale * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight, scale = ctx.saved_tensors
        unit, inner = x * scale, grad * weight
        of_weight = (grad * unit).flatten(0, -2).sum(0)
        of_x = scale * (inner - unit * (inner * unit).mean(-1, keepdim=True))
        return overwrite(grad.contiguous(), of_x), of_weight, None


@retape.repeatable
class Gate(torch.autograd.Function):
    """Its backward writes both gradients over the tensors that it saved."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return F.silu(a) * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        of_a, of_b = torch.ops.aten.silu_backward(grad * b, a), grad * F.silu(a)
        return overwrite(a, of_a), overwrite(b, of_b)


@retape.repeatable(overwrites=["q", "k"])
class Rotary(torch.autograd.Function):
    """Rotates queries and keys where they lie."""

    @staticmethod
    def rotate(x, cos, sin):
        x = x.transpose(1, 2).contiguous()  # no copy, for the result of a projection
        first, second = x.chunk(2, -1)
        turned = x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
        return overwrite(x, turned).transpose(1, 2)

    @staticmethod
    def forward(ctx, q, k, cos, sin):
        ctx.save_for_backward(cos, sin)
        return Rotary.rotate(q, cos, sin), Rotary.rotate(k, cos, sin)

    @staticmethod
    def backward(ctx, of_q, of_k):
        cos, sin = ctx.saved_tensors
        return Rotary.rotate(of_q, cos, -sin), Rotary.rotate(of_k, cos, -sin), None, None


@retape.repeatable(overwrites="logits")
class Loss(torch.autograd.Function):
    """Its forward writes the gradient over the logits, and saves that."""

    @staticmethod
    def forward(ctx, logits, target):
        loss = 0
        for rows, classes in zip(logits.split(32), target.split(32), strict=True):
            loss += F.cross_entropy(rows, classes, reduction="sum")
            overwrite(rows, (rows.softmax(1) - F.one_hot(classes, rows.shape[1])) / len(logits))
        ctx.save_for_backward(logits.detach())
        return loss / len(logits)

    @staticmethod
    def backward(ctx, grad):
        (saved,) = ctx.saved_tensors
        for rows in saved.split(32):
            overwrite(rows, rows * grad)
        return saved, None


@torch.library.custom_op("retape_bench::attention", mutates_args=())
def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)


attention.register_autograd(
    lambda ctx, grad, _: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, *ctx.saved_tensors, 0.0, True
    ),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)


def _attend(self, hidden_states, position_embeddings, **_):
    q, k, v = (
        project(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    mixed = attention(*Rotary.apply(q, k, *position_embeddings), v)[0]
    return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


_FORWARDS = {
    "LlamaRMSNorm": lambda self, x: Norm.apply(x, self.weight, self.variance_epsilon),
    "LlamaMLP": lambda self, x: self.down_proj(Gate.apply(self.gate_proj(x), self.up_proj(x))),
    "LlamaAttention": _attend,
}


def fuse(model: torch.nn.Module) -> None:
    for module in model.modules():
        if (forward := _FORWARDS.get(type(module).__name__)) is not None:
            module.forward = types.MethodType(forward, module)
