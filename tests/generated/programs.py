"""A small register machine whose programs are awkward forward and backward passes.

Every register holds a 4 x 4 tensor, so any instruction applies to any registers. Writing to a
register lets go of its old tensor, which is what allows a tape to evict that.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

import retape
from benchmarks.fused import overwrite
from tests.saved.oracle import reseed

N = 4
REGISTERS = 4
CLASSES = 2**14 + N * N
"""A one-hot tensor of N * N rows of this width is just over 1 MiB."""
_ROWS = np.random.default_rng(0).standard_normal((3 * N, 129), np.float32)
_IDS = np.random.default_rng(0).integers(CLASSES, size=(N * N, 1))


@retape.repeatable
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        inner = x.cos()
        ctx.save_for_backward(inner, y)
        return x.sin() * y

    @staticmethod
    def backward(ctx, grad):
        inner, y = ctx.saved_tensors
        return grad * inner * y, grad * inner


class Odd(torch.autograd.Function):
    """Overwrites its argument unseen, draws numbers, or calls another Function."""

    @staticmethod
    def forward(ctx, x, y, way):
        if way == "overwrite":
            result = overwrite(x, x.sin() + y.to(x.dtype)).view_as(x)
        elif way == "in place":
            ctx.mark_dirty(result := x.sin_())
        else:
            result = F.dropout(x, 0.5) if way == "draw" else Scaled.apply(x, y) + 1
        ctx.save_for_backward(result.cos(), y)
        return result

    @staticmethod
    def backward(ctx, grad):
        inner, y = ctx.saved_tensors
        return grad * inner, grad * y, None


Undeclared = type("Undeclared", (Odd,), {})
Overwriting = retape.repeatable(type("Overwriting", (Odd,), {}), overwrites="x")
retape.repeatable(Odd)


def _on_a_copy(way, function=Odd):
    def instruction(m, x, y):
        x = x.clone(memory_format=torch.contiguous_format)
        return (x + y).sin() + function.apply(x, y, way) + x

    return instruction


def _like(x, y):
    return y.to(x.dtype)


def _product(multiply):
    def instruction(m, x, y):
        with m.autocast():
            return multiply(m, x.float(), y.float())

    return instruction


def _batch_norm(training):
    return lambda m, x, y: F.batch_norm(
        x.float(), m.mean, m.variance, m.weight[0], m.bias, training
    )


def _attention(m, x, y):
    query, key = x[None, None], y[None, None]
    return F.scaled_dot_product_attention(query, key, key, is_causal=True)[0, 0]


def _complex(m, x, y):
    z = torch.complex(x.float(), y.float())
    return (z.conj() * z.sin()).conj().imag


def _quietly(write):
    def instruction(m, x, y):
        with torch.no_grad():
            write(m, x, y)
        return x

    return instruction


def _after_reading(write):
    def instruction(m, x, y):
        x = x.clone()
        return (x + y).sin() + write(m, x, y)

    return instruction


def _into_out(m, x, y):
    torch.mul(x.detach().float(), 0.5, out=m.buffer)
    return y + m.buffer


def _assign(m, x, y):
    x[1:3] = y[:2].cos()
    return x


def _fill_empty(m, x, y):
    out = x.new_empty(N, N)
    out[:2], out[2:] = x[2:], y[:2]
    return out


def _checkpoint(m, x, y):
    return torch.utils.checkpoint.checkpoint(lambda a, b: a.sin() * b, x, y, use_reentrant=False)


def _hooked(m, x, y):
    m.aliased = True
    if not m.taped:
        return x.sin() * y
    with retape.saved_tensors_hooks(lambda tensor, info: [tensor], lambda box: box[0]):
        return x.sin() * y


def _cut(m, x, y):
    result = x.cos()
    if x.grad_fn is not None:
        retape.cut(x)
    return result + y


def _loss(m, x, y):
    m.losses.append(x.float().sin().sum())
    return x


def _gradient_now(m, x, y):
    total = x.float().sin().sum()
    m.backward(total, retain_graph=True)
    m.settled = True
    return x


def _penalty(m, x, y):
    grads = m.backward(x.float().sin().sum(), create_graph=True)
    m.losses += [grad.sin().sum() for grad in grads]
    m.aliased = True
    return x


def _borrow(m, array):
    return torch.from_numpy(array).to(m.device)


def _unaligned(m, x, y):
    """Nothing else holds this input, so the tape pays for it, and may spill it."""
    rows = _borrow(m, _ROWS[N + 1 : 2 * N + 1])
    return (x.float() @ rows).sin() @ rows.T / 129


def _one_hot(m, x, y):
    hot = torch.zeros(N * N, CLASSES, device=m.device).scatter_(1, _borrow(m, m.ids), 1.0)
    return (hot @ x.float().flatten().repeat(CLASSES // N**2)).view(N, N)


def _refill(*names):
    def instruction(m, x, y):
        for array in (getattr(m, name) for name in names):
            array[:] = np.roll(array, 1, 0)
        return x

    return instruction


def _export(m, x, y):
    if x.is_cpu and x.dtype is not torch.bfloat16 and not x.is_neg():
        m.exported = x.detach().numpy()
    return x


def _write_exported(m, x, y):
    m.exported[0] *= 0.5
    return x


def _replace_data(m, x, y):
    x.data = x.data.sign()
    return x


def _in_a_thread(instruction):
    def elsewhere(m, x, y):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(instruction, m, x, y).result()

    return elsewhere


PURE = {
    "sin": lambda m, x, y: x.sin(),
    "tanh": lambda m, x, y: x.tanh(),
    "gelu": lambda m, x, y: F.gelu(x),
    "add": lambda m, x, y: x + y,
    "mul": lambda m, x, y: x * y,
    "scale": lambda m, x, y: x * 0.5,
    "weigh": lambda m, x, y: x * m.weight,
    "bias": lambda m, x, y: x + m.bias,
    "add buffer": lambda m, x, y: x + m.buffer,
    "input": lambda m, x, y: m.input,
    "softmax": lambda m, x, y: x.softmax(1),
    "where": lambda m, x, y: torch.where(x > 0, x, y),
    "scale mask": lambda m, x, y: x * ((y > 0).to(x.dtype) * 2),
    "index": lambda m, x, y: x[m.order],
    "cat": lambda m, x, y: torch.cat([x[1:], _like(x, y)[:1]]),
    "index_copy": lambda m, x, y: x.index_copy(0, m.order[:1], _like(x, y)[:1]),
    "slice_scatter": lambda m, x, y: x.slice_scatter(_like(x, y)[:2], 0, 1, 3),
    "opaque": lambda m, x, y: x.float().logcumsumexp(0),
    "function": lambda m, x, y: Scaled.apply(x, y),
    "function draws": lambda m, x, y: Odd.apply(x, y, "draw"),
    "function nests": lambda m, x, y: Odd.apply(x, y, "nest"),
    "function overwrites": _on_a_copy("overwrite", Overwriting),
    "undeclared function": _on_a_copy("overwrite", Undeclared),
    "function in place": _on_a_copy("in place"),
    "without gradients": lambda m, x, y: y * torch.no_grad()(lambda: (x * 2).cos_())(),
    "checkpoint": _checkpoint,
    "hooks": _hooked,
    "clone": lambda m, x, y: x.clone(),
    "zeros_like": lambda m, x, y: torch.zeros_like(x),
    "fill empty": _fill_empty,
    # Products, which autocast changes.
    "matmul": _product(lambda m, x, y: x @ y / N),
    "linear": _product(lambda m, x, y: F.linear(x, m.weight, m.bias)),
    "convolve": _product(lambda m, x, y: F.conv1d(x[None], m.weight[..., None])[0]),
    "frozen convolve": _product(lambda m, x, y: F.conv1d(x[None], m.input[..., None])[0]),
    "attention": _product(_attention),
    # Types.
    "half": lambda m, x, y: x.bfloat16(),
    "double": lambda m, x, y: x.double(),
    "complex": _complex,
    # Views.
    "transpose": lambda m, x, y: x.t(),
    "expand": lambda m, x, y: x[1].expand(N, N),
    "chunk": lambda m, x, y: x.repeat(2, 1).chunk(2)[1],
    "strided": lambda m, x, y: torch.cat([x, _like(x, y)], 1)[:, ::2],
    "alias": lambda m, x, y: x,
    "detach": lambda m, x, y: x.detach(),
    # Several outputs.
    "layer_norm": lambda m, x, y: F.layer_norm(x.float(), (N,), m.weight[0]),
    "var_mean": lambda m, x, y: y * sum(torch.var_mean(x, 0)),
    "max": lambda m, x, y: y * x.max(1).values,
    "sort": lambda m, x, y: x.sort(dim=1, stable=True).values,
    "batch_norm": _batch_norm(True),
    "batch_norm eval": _batch_norm(False),
    # Randomness.
    "dropout": lambda m, x, y: F.dropout(x, 0.5),
    "noise": lambda m, x, y: x + torch.randn_like(x),
    "own noise": lambda m, x, y: x * torch.rand(N, generator=m.generator, device=x.device),
    "uniform_": lambda m, x, y: x * torch.empty_like(x).uniform_(),
    # Memory from NumPy.
    "unaligned": _unaligned,
    "add array": lambda m, x, y: x + _borrow(m, m.added),
    "times array": lambda m, x, y: x * m.factor,
    "one hot": _one_hot,
    "export": _export,
    # A second thread.
    "thread": _in_a_thread(lambda m, x, y: x.sin() * y),
    "thread draws": _in_a_thread(lambda m, x, y: x + torch.randn_like(x)),
    # Not computations.
    "tag": lambda m, x, y: retape.tag(x, "state"),
    "cut": _cut,
    "loss": _loss,
    "gradient now": _gradient_now,
    "penalty": _penalty,
}
_IN_PLACE = {
    "add_": lambda m, x, y: x.add_(y),
    "mul_": lambda m, x, y: x.mul_(y),
    "relu_": lambda m, x, y: x.relu_(),
    "copy_": lambda m, x, y: x.copy_(y),
    "t_": lambda m, x, y: x.t_(),
    "dropout_": lambda m, x, y: F.dropout(x, 0.5, inplace=True),
    "assign": _assign,
    "index_put_": lambda m, x, y: x.index_put_((m.order[:2],), _like(x, y)[:2].cos()),
    "index_add_": lambda m, x, y: x.index_add_(0, m.order[:2], _like(x, y)[:2].cos()),
    "quiet add_": _quietly(lambda m, x, y: x.add_(1)),
}
WRITES = {
    **_IN_PLACE,
    # Most writes to a tensor in use are errors in plain PyTorch. These never are.
    **{f"clone {n}": lambda m, x, y, f=f: f(m, x.clone(), y) for n, f in _IN_PLACE.items()},
    **{f"read, {n}": _after_reading(f) for n, f in _IN_PLACE.items()},
    "write buffer": _quietly(lambda m, x, y: m.buffer.lerp_(x.float(), 0.5)),
    "write bias": _quietly(lambda m, x, y: m.bias.mul_(0.9)),
    "foreach": _quietly(lambda m, x, y: torch._foreach_add_([m.buffer, m.bias], 1.0)),
    "out=": _into_out,
    "foreach saved": _quietly(lambda m, x, y: torch._foreach_mul_([m.weight, m.buffer], 0.5)),
    "write data": lambda m, x, y: (x.data.mul_(0.5), x)[1],
    "write weight's data": lambda m, x, y: (m.weight.data.mul_(0.5), x)[1],
    "replace data": _replace_data,
}
UNSEEN = {
    "refill": _refill("added", "ids"),
    "refill saved": _refill("saved"),
    "write numpy": lambda m, x, y: _write_exported(m, _export(m, x, y), y),
    "write exported": _write_exported,
    "thread writes": _after_reading(_in_a_thread(_IN_PLACE["quiet add_"])),
    "thread writes buffer": _in_a_thread(WRITES["write buffer"]),
}
"""Writes that no recorder sees. If a replay depends on one, the tape has to raise an error."""
INSTRUCTIONS = {**PURE, **WRITES, **UNSEEN}
UNVERSIONED = (
    *("write data", "write weight's data", "replace data"),
    *("refill saved", "write numpy", "write exported"),
)
"""Writes to what may have been saved, which autograd itself misses."""
RISKY = [*_IN_PLACE, "foreach saved"]
"""Often an error in plain PyTorch."""
ORDERS = ("once", "inside", "twice", "each", "reversed", "some", "second order", "step", "refill")


@dataclass(frozen=True)
class Program:
    blocks: tuple[tuple[tuple[str, int], ...], ...]
    """Forward passes. An instruction is a name, and three register numbers as digits."""
    order: str = "once"
    autocast: bool = False
    detach: bool = False
    """Between the blocks."""

    def uses(self, *names):
        steps = (name for block in self.blocks for name, _ in block)
        return self.order in names or any(name in names for name in steps)


class Machine:
    """Runs a program. `trace` gets all that a user could observe."""

    def __init__(self, program, device):
        self.program, self.device, self.trace, self.losses = program, device, [], []
        self.generator = torch.Generator(device).manual_seed(1)
        reseed()
        first, second, self.input, self.buffer = (torch.randn(N, N, device=device) for _ in "1234")
        self.weight, self.bias = torch.nn.Parameter(first), torch.nn.Parameter(second[0].clone())
        self.leaves = [self.weight, self.bias, second.requires_grad_()]
        self.mean, self.variance = torch.zeros(N, device=device), torch.ones(N, device=device)
        self.order = torch.tensor([2, 0, 3, 1], device=device)
        self.added, self.saved, self.exported = (_ROWS[:N, :N].copy() for _ in "123")
        self.ids, self.factor = _IDS.copy(), _borrow(self, self.saved)
        self.registers, self.settled, self.aliased = [], False, False

    def autocast(self):
        if not self.program.autocast:
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16)

    def run(self, context):
        program, self.taped = self.program, isinstance(context, retape.Tape)
        for index, block in enumerate(program.blocks):
            with context:
                self.forward(block)
                if program.order == "inside" and index == len(program.blocks) - 1:
                    self.backward(sum(self.losses))
            self.settled = True
            if program.detach:
                self.registers = [x.detach() for x in self.registers]
        self.registers, self.exported = [], None
        self.finish(program.order, sum(self.losses))
        self.trace += [self.buffer, self.bias.detach(), self.mean, self.variance]
        self.trace += [torch.rand(1, device=self.device), self.generator.get_state()]

    def forward(self, block):
        if not self.registers:
            x = self.leaves[2]
            self.registers = [x + 1, x * self.weight, self.input + self.bias, x - self.input]
        r = self.registers
        for name, digits in block:
            to, a, b = (digits // REGISTERS**place % REGISTERS for place in range(3))
            if self.can_run(name, r[a], r[b]):
                r[to] = INSTRUCTIONS[name](self, r[a], r[b])
        self.losses.append((sum(x.float().sin() for x in r) + self.leaves[2]).sum())
        self.trace.append(self.losses[-1].detach())

    def can_run(self, name, x, y):
        """Leave out the writes that torch itself refuses, or gets wrong."""
        unversioned = name == "batch_norm" and self.program.uses("batch_norm eval")
        if self.settled and (unversioned or name in UNVERSIONED):
            return False  # what a tape has put away stays as saved; autograd reads the new value
        if self.aliased and name == "replace data":
            return False  # under torch's hooks too, what was saved may be an alias of this object
        if name not in _IN_PLACE and name not in ("write data", "replace data"):
            return True
        shared = x.untyped_storage() is y.untyped_storage()
        return not (0 in x.stride() or x.storage_offset() or (shared and x is not y))

    def backward(self, loss, leaves=None, **options):
        if not loss.requires_grad:
            return []
        grads = torch.autograd.grad(loss, leaves or self.leaves, allow_unused=True, **options)
        self.trace += [None if grad is None else grad.detach() for grad in grads]
        return [grad for grad in grads if grad is not None]

    def finish(self, order, total):
        if order in ("each", "reversed"):
            for loss in self.losses[:: 1 if order == "each" else -1]:
                self.backward(loss, retain_graph=True)
        elif order == "twice":
            self.backward(total, retain_graph=True)
        elif order == "some":
            self.backward(total, [self.bias], retain_graph=True)
        elif order == "second order":
            total = total + sum(g.sin().sum() for g in self.backward(total, create_graph=True))
        elif order == "refill":
            UNSEEN["refill"](self, None, None)
        elif order == "step":
            self.bias.grad = torch.ones_like(self.bias)
            torch.optim.SGD([self.bias], lr=0.1).step()
        if order != "inside":
            self.backward(total)
