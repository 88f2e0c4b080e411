"A head, a loss or a model of the user's own keeps the guarantees, or is told which it cannot."

import json
import os
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.test_utils import synth_learner
from fastai.text.all import (
    AWD_LSTM,
    BCEWithLogitsLossFlat,
    Callback,
    CategoryBlock,
    ColReader,
    DataBlock,
    Learner,
    LinearDecoder,
    Pad_Chunk,
    PoolingLinearClassifier,
    TextBlock,
    TextDataLoaders,
    hook_output,
    hook_outputs,
    text_classifier_learner,
)
from harness import (
    MICRO,
    ROOT,
    Job,
    cli,
    flat,
    gap,
    on_ranks,
    python,
    recorded,
    run_script,
    small_classifier,
    small_lm,
    steps,
    weather,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from ulmfit_dist.all import (
    AccumulateGradients,
    EncoderHandoff,
    Resumable,
    UlmfitError,
    bundle_from,
    clas_dls,
    docstrings,
    export_fastai,
    lm_dls,
    load_bundle,
    predict_texts,
    prepare_corpus,
)

pytestmark = pytest.mark.full


class SameHead(PoolingLinearClassifier):
    def forward(self, pair):
        return super().forward(pair)


class SameDecoder(LinearDecoder):
    def forward(self, states):
        return super().forward(states)


class AttentionHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.out = (
            nn.Linear(16, 1, bias=False),
            nn.Sequential(nn.BatchNorm1d(16), nn.AlphaDropout(0.1), nn.Linear(16, 3)),
        )

    def forward(self, pair):
        states, padding = pair
        return (
            self.out((self.score(states).masked_fill(padding[..., None], -1e9).softmax(1) * states).sum(1)),
            states,
            states,
        )


class Net(nn.Module):
    def __init__(self, corpus, middle, n_out=None, inner_dropout=0.0):
        super().__init__()
        self.embedding, self.middle, self.pools = nn.Embedding(len(corpus.vocab), 8), middle, n_out is not None
        self.rnn, self.out = (
            nn.GRU(8, 8, 2, batch_first=True, dropout=inner_dropout),
            nn.Linear(8, n_out or len(corpus.vocab)),
        )

    def forward(self, ids):
        states = self.rnn(self.middle(self.embedding(ids)))[0]
        return self.out(states.mean(1) if self.pools else states)


class Checkpointed(nn.Dropout):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Stateful(nn.Module):
    carried = 0.0

    def forward(self, x):
        out, self.carried = x + self.carried, x.detach().mean((0, 1))
        return out


class Normed(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class TwoOutputs(Net):
    def forward(self, ids):
        return {"logits": (logits := super().forward(ids)), "size": logits.norm(dim=1)}


def own(corpus, case, micro_bs=None, cbs=()):
    torch.manual_seed(0)
    cbs = [*cbs, AccumulateGradients(micro_bs)]
    middle = {"checkpointed": Checkpointed(), "centred": Centred(), "stateful": Stateful(), "normed": Normed(8)}.get(
        case, nn.Dropout(0.3)
    )
    if case == "head":
        learn = small_classifier(corpus, cbs=cbs)
        learn.model[1] = AttentionHead()
    elif case == "decoder":
        learn = small_lm(corpus, cbs=cbs)
        learn.model[1].__class__ = SameDecoder
    elif case == "root loss":
        learn = small_lm(corpus, cbs=cbs, loss_func=lambda logits, y: nn.functional.cross_entropy(logits, y).sqrt())
    elif case == "language model":
        loss = lambda logits, y: nn.functional.cross_entropy(logits.transpose(1, 2), y)  # noqa: E731
        learn = recorded(Learner(lm_dls(corpus, 13, 20), Net(corpus, middle), loss_func=loss, cbs=cbs))
    elif case == "two outputs":
        loss = lambda out, y: nn.functional.cross_entropy(out["logits"], y) + out["size"].std()  # noqa: E731
        learn = recorded(Learner(clas_dls(corpus, 13), TwoOutputs(corpus, middle, 3), loss_func=loss, cbs=cbs))
    else:
        learn = recorded(
            Learner(clas_dls(corpus, 13), Net(corpus, middle, 3, 0.3 * (case == "inner dropout")), cbs=cbs)
        )
    learn.model.double()
    return learn


@pytest.mark.parametrize(
    "case", ["head", "decoder", "classifier", "language model", "inner dropout", "checkpointed", "two outputs"]
)
def test_layouts_and_resuming_agree(corpus, case, capsys):
    def work(micro_bs, *cbs):
        learn = own(corpus, case, micro_bs, cbs)
        return steps(learn, 8), flat(learn)

    expected, weights = work(None)
    assert ("one row at a time" in capsys.readouterr().err) == (case in ("inner dropout", "checkpointed"))
    assert gap(weights, flat(own(corpus, case))) > 1e-3
    for procs, micro_bs in (1, 4), (3, 2):
        losses, found = on_ranks(procs, work, micro_bs)[-1]
        assert gap(losses, expected) < 1e-6 and gap(found, weights) < 1e-6
    with pytest.raises(ZeroDivisionError):
        work(None, Resumable("run", 2), Callback(before_batch=lambda cb: 1 / (cb.train_iter - 5)))
    assert torch.equal(work(None, Resumable("run"))[1], weights)


@pytest.mark.parametrize("case", ["classifier", "language model"])
def test_without_dropout_the_steps_are_plain_pytorchs(corpus, case):
    learn, plain = own(corpus, case, 3), own(corpus, case)
    learn.model.middle.p = plain.model.middle.p = 0.0
    learn.fit(1, 1e-2)
    plain.create_opt()
    plain.opt.set_hyper("lr", 1e-2)
    for x, y in plain.dls.train:
        plain.loss_func(plain.model(x.as_subclass(torch.Tensor)), y.as_subclass(torch.Tensor)).backward()
        plain.opt.step()
        plain.opt.zero_grad()
    assert gap(flat(learn), flat(plain)) < 1e-6


def test_a_head_that_does_what_fastais_does_takes_the_same_steps_in_a_new_order_each_epoch(corpus):
    stock, learn, firsts = small_classifier(corpus, 64, micro_bs=9), small_classifier(corpus, 64, micro_bs=9), []
    learn.model[1].__class__ = SameHead
    learn.add_cb(Callback(before_step=lambda cb: cb.iter or firsts.append(cb.xb[0].tolist())))
    for one in stock, learn:
        one.model.double()
        one.fit(2, 1e-2)
    assert gap(flat(learn), flat(stock)) < 1e-6 and firsts[0] != firsts[1]


@pytest.mark.parametrize(
    "case, cause",
    [
        ("normed", "BatchNorm"),
        ("centred", "mixes the rows"),
        ("stateful", "carries state"),
        ("root loss", "not a mean over tokens"),
    ],
)
def test_what_cannot_be_cut_says_so_before_the_first_step(corpus, case, cause, capsys):
    assert len(steps(own(corpus, case, "auto"), 3)) == 3 and cause in capsys.readouterr().err
    learn = own(corpus, case, 4)
    before = flat(learn)
    with pytest.raises(UlmfitError, match=cause):
        learn.fit(1)
    assert torch.equal(flat(learn), before)
    assert all(
        isinstance(error, UlmfitError) and cause in str(error)
        for error in Job(2, lambda: steps(own(corpus, case), 1)).outcomes()
    )


@pytest.mark.parametrize("n_out", [3, None])
def test_a_loss_kept_on_the_model_counts_and_an_unused_weight_is_not_decayed(corpus, n_out):
    class Keeps(nn.Module):
        def forward(self, x):
            self.aux = x.square().mean()
            return x

    def add(cb):
        cb.learn.loss_grad = cb.loss_grad + 50 * cb.model.middle.aux

    def fit(*cbs):
        torch.manual_seed(0)
        model = Net(corpus, Keeps(), n_out)
        model.unused = nn.Parameter(torch.ones(3, 3))
        steps(
            recorded(Learner(clas_dls(corpus) if n_out else lm_dls(corpus, 64, 40), model, wd=1.0, cbs=list(cbs))),
            8,
            0.1,
        )
        assert torch.equal(model.unused, torch.ones(3, 3))
        return float(model.middle.aux.detach())

    assert fit(Callback(after_loss=add)) < 0.9 * fit()
    with pytest.raises(UlmfitError, match="keeps a loss of its own"):
        fit(AccumulateGradients(4))


@pytest.mark.parametrize("disguise", ["masked logit", "zero output layer"])
def test_state_is_found_behind(corpus, disguise):
    model = Net(corpus, Stateful())
    model.out.bias.data[1].fill_(-1e4) if disguise == "masked logit" else model.out.weight.data.zero_()
    before = model.out.weight.clone()
    with pytest.raises(UlmfitError, match="carries state"):
        Learner(lm_dls(corpus, 8, 9), model, cbs=AccumulateGradients(2)).fit(1)
    assert torch.equal(model.out.weight, before)


def test_a_language_model_gives_losses_with_its_predictions(corpus):
    probabilities, targets, losses = small_lm(corpus).get_preds(with_loss=True)
    assert gap(losses, -probabilities.gather(2, targets.clamp(min=0)[..., None])[:, :20, 0].log().mean(1)) < 1e-5


def test_what_would_train_wrongly_is_refused(corpus):
    with pytest.raises(UlmfitError, match="bidir"):
        small_lm(corpus, config=MICRO | {"bidir": True})
    learn = small_classifier(corpus, freeze=True)
    learn.model[1] = AttentionHead()
    with pytest.raises(UlmfitError, match="create_opt"):
        learn.fit(1)
    for cb in Resumable("run"), AccumulateGradients(2):
        with pytest.raises(UlmfitError, match="for text|cannot be shared"):
            synth_learner(cbs=cb).fit(1)
    with pytest.raises(UlmfitError, match="Did you mean 'drop_mult'"):
        small_lm(corpus, drop_mul=0.1)


def test_stock_loaders_under_an_unknown_model_are_shared_without_a_callback(corpus):
    def work(opt_in):
        torch.manual_seed(0)
        dls = TextDataLoaders.from_df(
            docstrings(per_library=30), bs=12 // int(os.environ["WORLD_SIZE"]), seed=0, num_workers=0
        )
        learn = recorded(Learner(dls, Net(corpus, nn.Dropout(), 3), cbs=[AccumulateGradients()] * opt_in))
        return steps(learn, 5, 1e-3)

    assert gap(on_ranks(2, work, False)[0], on_ranks(1, work, True)[0]) < 1e-5


@pytest.mark.parametrize("tok", ["spacy", "sentencepiece", "bpe"])
@pytest.mark.parametrize("options", [{}, {"drop_mult": 0}, {"ps": [0, 0.1], "lin_ftrs": [7, 5]}])
def test_a_bundle_and_a_call_of_the_model_are_the_learners_predictions(tok, options):
    texts = list(docstrings(per_library=8).text)
    learn = small_classifier(
        prepare_corpus(docstrings(per_library=30), "c", tok=tok, max_vocab=300, workers=1), **options
    )
    learn.fit(1, 1e-2)
    expected = learn.get_preds(dl=(dl := learn.dls.test_dl(texts, bs=99)))[0]
    assert (
        gap([result["probability"] for result in predict_texts(bundle_from(learn).save("b"), texts)], expected.amax(1))
        < 1e-5
    )
    assert gap(learn.model.eval()(dl.one_batch()[0])[0].detach().softmax(1), expected[dl.get_idxs()]) < 1e-5


def test_a_bundle_keeps_its_threshold_and_its_twin_and_an_export_drops_neither(capsys):
    corpus = prepare_corpus(
        [(text, [label, "long"][: 1 + (len(text) > 35)]) for text, label in weather()], "c", workers=1
    )
    learn = small_classifier(corpus, loss_func=BCEWithLogitsLossFlat(thresh=0.01))
    learn.show_results(max_n=9)
    assert "down;long;up" in capsys.readouterr().out
    assert next(predict_texts(bundle_from(learn).save("b"), "mild day"))["label"] == ["down", "long", "up"]
    bundle_from(small_classifier(corpus, backwards=True)).save("b/backward")
    assert (
        list(predict_texts(load_bundle("b").save("copy"), "mild"))
        == list(predict_texts("b", "mild"))
        != list(predict_texts(bundle_from(learn), "mild"))
    )
    with pytest.raises(UlmfitError, match="backwards=False.*backwards=True"):
        export_fastai("b", "stock")
    assert not Path("stock").exists()
    for backwards in False, True:
        weights = torch.load(export_fastai("b", "stock", backwards=backwards) / "model.pth")
        expected = load_bundle("b", backwards=backwards).model().state_dict()
        assert all(torch.equal(weights[name], expected[name]) for name in expected)


@pytest.mark.parametrize("case", ["head", "decoder", "classifier", "activation"])
def test_what_could_not_be_loaded_is_not_saved(corpus, case):
    learn = small_classifier(corpus) if case == "activation" else own(corpus, case)
    if case == "activation":
        learn.model[1].layers[0][-1] = nn.GELU()
        assert torch.equal(flat(small_classifier(corpus, start_from=bundle_from(learn)))[:99], flat(learn)[:99])
    for save in lambda: bundle_from(learn).save("b"), lambda: learn.fit(1, cbs=EncoderHandoff("b")):
        with pytest.raises(UlmfitError, match="could not be loaded again"):
            save()
    assert not Path("b").exists() and not learn.step_losses.seen


def test_hooks_on_the_encoder_fire_and_change_nothing(corpus):
    learn, lm = small_classifier(corpus), small_lm(corpus)
    expected = learn.predict("Close the socket.")[2]
    with hook_outputs([learn.model[0], learn.model[0].module, learn.model[0].module.rnns[0]]) as hooks:
        assert gap(learn.predict("Close the socket.")[2], expected) < 1e-6
        (states, mask), last, (first, _) = hooks.stored
    assert torch.equal(states, last) and states.shape == (1, 6, 16) and first.shape == (1, 6, 24) and not mask.any()
    with hook_output(lm.model[0]) as hook:
        assert steps(lm, 2) == steps(small_lm(corpus), 2) and hook.stored.shape[-1] == 16


def test_weighted_sampling_keeps_its_weights_on_any_layout():
    def work():
        frame = pd.DataFrame(weather(), columns=["text", "label"])
        block = DataBlock((TextBlock.from_df("text"), CategoryBlock), get_x=ColReader("text"), get_y=ColReader("label"))
        weights, bs = (frame.label == "up").to_numpy() * 8.0 + 1, 8 // int(os.environ["WORLD_SIZE"])
        dls = block.datasets(frame).weighted_dataloaders(weights, bs=bs, before_batch=Pad_Chunk(), num_workers=0)
        learn, seen = text_classifier_learner(dls, AWD_LSTM, config=MICRO, pretrained=False), []
        with learn.distrib_ctx():
            learn.fit(1, cbs=Callback(before_step=lambda cb: seen.extend(cb.yb[0].tolist())))
        return seen

    (alone,), (first, second) = on_ranks(1, work), on_ranks(2, work)
    assert alone == first == second and 0.8 < sum(alone) / len(alone) < 0.97


def test_the_gru_family_of_the_docs_needs_no_edit_to_the_package():
    cells = [
        "".join(cell["source"]) for cell in json.loads((ROOT / "nbs/own_models.ipynb").read_text("utf-8"))["cells"]
    ]
    module, script = (
        next(cell for cell in cells if mark in cell) for mark in ("%%writefile gru.py", "learn.fit_one_cycle")
    )
    assert len(module.splitlines()) < 80
    Path("gru.py").write_text(module.partition("\n")[2])
    Path("train.py").write_text(script)
    kill = "cbs.append(Callback(before_batch=lambda cb: cb.train_iter == 17 and os.kill(os.getpid(), 9)))\nlearn = "
    Path("killed.py").write_text(script.replace("learn = ", kill))
    assert python("-m", "fastai.launch", "--procs", 2, "killed.py", check=False).returncode == 128 + signal.SIGKILL
    assert "Resuming fit 0" in on_ranks(2, run_script, "train.py")[0]
    os.rename("run", "resumed")
    on_ranks(2, run_script, "train.py")
    assert Path("run/bundle/model.safetensors").read_bytes() == Path("resumed/bundle/model.safetensors").read_bytes()
    (frame := docstrings()).to_csv("texts.csv", index=False)
    assert "call register_family first" in cli("predict resumed texts.csv", 2)
    Path("gru-1.dist-info").mkdir()
    Path("gru-1.dist-info/METADATA").write_text("Name: gru\nVersion: 1\n")
    Path("gru-1.dist-info/entry_points.txt").write_text("[ulmfit_dist.families]\ngru = gru:GRUFamily\n")
    lines = python("-m", "ulmfit_dist.cli", "predict", "resumed", "texts.csv").stdout.splitlines()
    assert (frame.label == [json.loads(line)["label"] for line in lines]).mean() > 0.8
