import csv
import pickle

import lightning
import peft
import pytest
import pytorch_lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from retape import BudgetError, Keep, Recompute, RetapeWarning, Rule, Tape
from retape._core.errors import UsageError
from retape.integrations import pytorch_lightning as for_pytorch_lightning
from retape.integrations.lightning import TapeCallback
from tests.saved.training import far_bytes

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore::lightning_fabric.utilities.warnings.PossibleUserWarning",
)

BUDGET = 8192
DATA = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))


class Module(lightning.LightningModule):
    def __init__(self, lora=False):
        super().__init__()
        torch.manual_seed(0)
        blocks = [(nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.1)) for _ in range(8)]
        self.net = nn.Sequential(*(layer for block in blocks for layer in block))
        if lora:
            adapters = peft.LoraConfig(r=2, target_modules=["0", "3", "21"])
            self.net = peft.get_peft_model(self.net, adapters)
        self.taped, self.validated = [], set()

    def loss(self, batch):
        self.taped.append(is_taping())
        return (self.net(batch) - batch).square().mean()

    def training_step(self, batch, index):
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, index):
        self.validated.add((is_taping(), self.net.training))

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 1e-2)


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for half in batch.chunk(2):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(half))
            self.optimizers().step()


class LineSearch(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)


class ReturnsNone(Module):
    def training_step(self, batch, index):
        loss = self.loss(batch)
        return None if index == 1 else loss


class EndsEpochEarly(Module):
    def on_train_batch_start(self, batch, index):
        return -1 if index == 2 else None


class CachedLoss(Module):
    def training_step(self, batch, index):
        def again(grad):
            for half in batch.chunk(2):
                with torch.enable_grad():
                    (self.loss(half) * grad).backward()

        loss = torch.ones((), requires_grad=True)
        loss.register_hook(again)
        return loss


class Checkpointed(Module):
    def __init__(self):
        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=8,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
        )
        self.net = transformers.LlamaModel(config)
        self.net.gradient_checkpointing_enable({"use_reentrant": False})
        self.seen = set()

    def loss(self, batch):
        self.taped.append(is_taping())
        output = self.net(inputs_embeds=batch[None])
        self.seen.add((self.net.layers[0].gradient_checkpointing, output.past_key_values))
        return (output.last_hidden_state - batch).square().mean()


def is_taping():
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def fit(module, *callbacks, logger=False, package=lightning, **options):
    trainer = package.Trainer(
        max_epochs=2,
        accelerator="cpu",
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=list(callbacks),
        **options,
    )
    torch.manual_seed(1)
    trainer.fit(module, DataLoader(DATA, 16), DataLoader(DATA, 64))
    return module


def assert_same_training(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert all(module.taped) and not any(expected.taped) and not is_taping()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("lora", [False, True])
def test_training_is_identical(lora, precision):
    options = {"precision": precision, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    tape = Tape(budget=BUDGET // 2)
    module = fit(Module(lora), TapeCallback(tape), **options)
    assert_same_training(module, fit(Module(lora), **options))
    report = tape.report()
    assert report.replayed_ops and report.peak_bytes <= tape.budget < report.saved_bytes / 2


@pytest.mark.parametrize("kind", [Manual, LineSearch, ReturnsNone, EndsEpochEarly, CachedLoss])
def test_other_kinds_of_step(kind):
    tape = Tape(Rule(Recompute(), module="net.*"))
    assert_same_training(fit(kind(), TapeCallback(tape)), fit(kind()))
    assert tape.held_bytes == 0


@pytest.mark.parametrize("kind", [Module, Manual])
def test_an_exception_closes_the_block(kind):
    module, callback = kind(), TapeCallback(Tape(budget=BUDGET))
    with module.net[4].register_forward_hook(lambda *_: {}["key"]), pytest.raises(KeyError):
        fit(module, callback)
    assert not is_taping()
    fit(module, callback)
    assert all(module.taped)


def test_a_closure_that_runs_again_without_the_tape_is_a_warning():
    class Twice(torch.optim.SGD):
        def step(self, closure):
            closure()
            return super().step(closure)

    module = Module()
    module.configure_optimizers = lambda: Twice(module.parameters(), lr=0.1)
    with pytest.warns(RetapeWarning, match="only the first run"):
        fit(module, TapeCallback())


def test_a_budget_that_cannot_be_met_stops_training_before_the_update():
    module = Module()
    with pytest.raises(BudgetError):
        fit(module, TapeCallback(Tape(Rule(Keep()), budget=100)))
    assert_same_training(module, Module())


def test_the_callback_can_be_pickled_for_a_spawned_process():
    callback = TapeCallback(Tape(budget=BUDGET))
    fit(Module(), callback)
    twin = pickle.loads(pickle.dumps(callback))
    assert all(fit(Module(), twin).taped) and twin.tape.report().replayed_ops


@pytest.mark.parametrize("given", [{}, {"peak": "1GiB"}, {"tape": Tape(budget="1MiB")}])
def test_a_limit_takes_over_from_checkpointing_and_gives_it_back(given):
    module = fit(Checkpointed(), callback := TapeCallback(**given))
    assert_same_training(module, fit(Checkpointed()))
    assert module.seen == {(False, None)} and callback.tape.report().saved_bytes
    assert module.net.layers[0].gradient_checkpointing and module.net.config.use_cache


def test_forward_passes_inside_backward_keep_the_budget():
    tape = Tape(budget=BUDGET // 2)
    assert_same_training(fit(CachedLoss(), TapeCallback(tape)), fit(CachedLoss()))
    assert tape.report().replayed_ops and tape.report().peak_bytes <= tape.budget


def test_a_forward_pass_in_a_hook_after_backward_has_read_a_saved_tensor():
    class LateHook(CachedLoss):
        def training_step(self, batch, index):
            return super().training_step(batch, index).exp()

    tape = Tape(budget=BUDGET // 2)
    assert_same_training(fit(LateHook(), TapeCallback(tape)), fit(LateHook()))
    assert not tape.report().unmanaged and tape.report().peak_bytes <= tape.budget


def test_a_peak_holds_in_validation_and_prediction():
    class Wide(Module):
        def forward(self, batch):
            parts = [batch.repeat(64, 1) + index for index in range(16)]  # 4 MiB
            return sum(parts), far_bytes(parts)

        def validation_step(self, batch, index):
            self.validated.add(self(batch)[1] > 0)

    module = fit(Wide(), TapeCallback(peak="2MiB"))
    assert module.validated == {True}
    [(found, moved)] = module.trainer.predict(module, DataLoader(DATA, 64))
    assert moved and torch.equal(found, module(DATA)[0])


def test_the_package_pytorch_lightning():
    class Old(pytorch_lightning.LightningModule):
        loss, configure_optimizers = Module.loss, Module.configure_optimizers
        training_step, validation_step = Module.training_step, Module.validation_step

        def __init__(self):
            super().__init__()
            self.net, self.taped, self.validated = Module().net, [], set()

    callback = for_pytorch_lightning.TapeCallback(peak="1GiB")
    module = fit(Old(), callback, package=pytorch_lightning)
    assert_same_training(module, fit(Old(), package=pytorch_lightning))
    assert callback.tape.report().saved_bytes and module.validated == {(True, False)}


def test_attach_says_to_use_the_callback_unless_the_module_calls_itself():
    class CallsItself(Module):
        forward = Module.loss

        def training_step(self, batch, index):
            return self(batch)

    with Tape().attach(module := Module()), pytest.warns(RetapeWarning, match="TapeCallback"):
        fit(module, max_steps=2)
    with Tape().attach(module := CallsItself()):
        assert all(fit(module, accumulate_grad_batches=2).taped)


@pytest.mark.parametrize("tape", [None, Tape(budget=BUDGET // 2)], ids=["auto", "budget"])
def test_figures_are_logged_at_the_trainers_steps(tape, tmp_path):
    logger, callback = lightning.pytorch.loggers.CSVLogger(tmp_path), TapeCallback(tape)
    fit(Module(), callback, logger=logger, log_every_n_steps=2, accumulate_grad_batches=2)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    ours, report = [row for row in rows if row["tape_replay_share"]], callback.tape.report()
    assert [row["step"] for row in ours] == [row["step"] for row in rows if row["loss"]] != []
    assert float(ours[-1]["tape_replay_share"]) == report.replayed_ops / report.forward_ops
    assert tape or float(ours[-1]["tape_peak_gib"]) * 2**30 == report.memory_peak


def test_it_takes_a_tape():
    with pytest.raises(UsageError, match="takes a Tape"):
        TapeCallback("1GiB")
