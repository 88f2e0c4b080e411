"Classifiers from encoders, sentence encoders and causal models, all of them small and built here."

import json
from pathlib import Path

import pytest
import torch
from fastai.text.all import Callback
from harness import Job, cli, flat, gap, on_ranks, recorded, steps, weather

from ulmfit_dist.all import (
    Resumable,
    UlmfitError,
    bundle_from,
    clas_dls,
    clas_learner,
    docstrings,
    generate,
    lm_dls,
    lm_learner,
    load_bundle,
    predict_texts,
    prepare_corpus,
)
from ulmfit_dist.train.runner import runner_of

FRAME = docstrings(per_library=40)
TEXTS = ["Close it.", "Write the record to the stream, and flush it. " * 9]


def classifier(start, frame=FRAME, **options):
    corpus = prepare_corpus(frame, "corpus", tok=start, workers=1)
    return recorded(clas_learner(clas_dls(corpus, 13), start, freeze=False, **options))


@pytest.mark.parametrize("name", ["bert", "sentence", "gpt2", "masked"])
def test_with_dropout_any_layout_and_a_resumed_run_agree(models, name, capsys):
    if name == "gpt2":
        pytest.importorskip("transformers", "5", reason="Older causal masks overflow in float64")

    def work(micro_bs, *cbs):
        if name == "masked":
            dls = lm_dls(prepare_corpus(FRAME, "corpus", tok=models["roberta"], workers=1), 7, 24)
            learn = recorded(lm_learner(dls, start_from=models["roberta"], micro_bs=micro_bs, cbs=cbs))
        else:
            learn = classifier(models[name], micro_bs=micro_bs, cbs=list(cbs))
        learn.model.double()
        return steps(learn, 6, 1e-3), flat(learn)

    expected, weights = work(None)
    assert "one row at a time" not in capsys.readouterr().err
    for procs, micro_bs in (1, 1), (2, 3):
        assert gap(on_ranks(procs, work, micro_bs)[-1][0], expected) < 1e-6
    with pytest.raises(ZeroDivisionError):
        work(None, Resumable("run", 2), Callback(before_batch=lambda cb: 1 / (cb.train_iter - 3)))
    assert torch.equal(work(None, Resumable("run"))[1], weights)


@pytest.mark.parametrize("name, room", [("bert", 40), ("roberta", 38), ("gpt2", 128)])
def test_the_bundle_is_transformers_own_classifier(models, name, room, capsys):
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    learn = classifier(models[name])
    assert f"documents are longer than {room} tokens" in capsys.readouterr().err
    assert torch.equal(
        *(
            model.get_input_embeddings().weight
            for model in (learn.model.hf, AutoModel.from_pretrained(models[name][3:]))
        )
    )
    steps(learn, 5)
    bundle_from(learn).save("b")
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained("b").eval(),
        AutoTokenizer.from_pretrained("b"),
    )
    for text, found, ours in zip(TEXTS, predict_texts("b", TEXTS), learn.get_preds(dl=learn.dls.test_dl(TEXTS))[0]):
        ids = tokenizer(text, truncation=True, max_length=learn.model.max_len, return_tensors="pt")["input_ids"]
        expected = model(ids).logits.softmax(-1)[0].detach()
        assert gap(ours, expected) < 1e-5 and found["probability"] == pytest.approx(float(expected.max()), abs=1e-5)
        assert found["label"] == model.config.id2label[int(expected.argmax())]


def test_a_sentence_encoder_keeps_its_pooling_and_prompt(models):
    from transformers import AutoModel, AutoTokenizer

    steps(learn := classifier(models["sentence"]), 5)
    head = load_bundle(bundle_from(learn).save("b")).weights
    model, tokenizer = AutoModel.from_pretrained("b").eval(), AutoTokenizer.from_pretrained("b")
    for text, found in zip(TEXTS, predict_texts(load_bundle("b").save("copy"), TEXTS)):
        states = model(tokenizer(f"query: {text}", truncation=True, max_length=30, return_tensors="pt")["input_ids"])[0]
        expected = (states[0].mean(0) @ head["weight"].T + head["bias"]).softmax(0).detach()
        assert found["probability"] == pytest.approx(float(expected.max()), abs=1e-5)


def test_the_masked_loss_is_that_of_transformers(models):
    learn = lm_learner(
        lm_dls(prepare_corpus(FRAME, "c", tok=models["bert"], workers=1), 99, 24), start_from=models["bert"], micro_bs=4
    )
    ((x, y),) = ([t.as_subclass(torch.Tensor) for t in batch] for batch in learn.dls.valid)
    ids, labels = torch.nn.functional.pad(x, (1, 0), value=2), torch.nn.functional.pad(y, (1, 0), value=-100)
    expected = learn.model.hf.eval()(ids, attention_mask=(ids != 0).long(), labels=labels).loss
    assert learn.validate()[0] == pytest.approx(float(expected.detach()), abs=1e-5)
    with pytest.raises(UlmfitError, match="cannot continue a text"):
        generate(bundle_from(learn))


def test_a_masked_models_pace_counts_all_the_tokens_that_it_reads(models):
    counts = []
    count = Callback(after_backward=lambda cb: counts.append(runner_of(cb.learn).fit.tokens))
    dls = lm_dls(prepare_corpus(FRAME, "c", tok=models["bert"], workers=1), 4, 24)
    steps(recorded(lm_learner(dls, start_from=models["bert"], cbs=count)), 3)
    assert counts[2] - counts[1] == 4 * 24


@pytest.mark.parametrize("kind", ["multi", "regression"])
def test_several_labels_and_regression(models, kind):
    rows = [(text, [label, "all"] if kind == "multi" else 2.0 * (label == "up") - 0.5) for text, label in weather()]
    corpus = prepare_corpus(rows, "c", tok=models["bert"], label_kind=kind, workers=1)
    learn = clas_learner(clas_dls(corpus, 16), models["bert"])
    assert [all(p.requires_grad for p in group) for group in learn.opt.param_lists] == [False, False, False, True]
    learn.fine_tune(6, 1e-2, lr_mult=2)
    (found,) = predict_texts(bundle_from(learn).save("b"), "sunny mild clear the day")
    assert found["label"] == (["all", "up"] if kind == "multi" else pytest.approx(1.5, abs=0.5))


@pytest.mark.parametrize("name, kind", [("roberta", "masked"), ("gpt2", "causal"), ("sentence", None)])
def test_fit_adapts_then_classifies_and_survives_a_kill_in_each_stage(models, name, kind):
    def until(file):
        import os

        from fastai.learner import Learner

        stock = Learner.one_batch
        Learner.one_batch = lambda learn, i, batch: (
            os._exit(9) if i == 2 and Path(file).exists() else stock(learn, i, batch)
        )
        cli(line.format("killed"))

    weather()
    line = f"fit t.csv {{}} --from {models[name]} --seq-len 16 --epochs 5 --lr 1e-2 --save-every 2 --workers 1"
    line += " --valid-pct 0.1"
    assert json.loads(cli(line.format("run")))["accuracy"] > 0.8 and "classifier" in cli("inspect run")
    assert (load_bundle("run/finetune").kind if Path("run/finetune").exists() else None) == kind
    for file in ["killed/finetune/curves.json"] * bool(kind) + ["killed/bundle"]:
        assert Job(1, until, file).outcomes() == [None]
    Path("killed").rename("moved")
    cli(line.format("moved"))
    assert cli("predict moved t.csv") == cli("predict run t.csv")


def test_lm_epochs_0_skips_the_language_model_and_mistakes_are_named(models, corpus):
    weather()
    for run, start in ("bert", f"--from {models['bert']}"), ("lstm", "--size tiny --teacher none"):
        cli(f"fit t.csv {run} {start} --lm-epochs 0 --epochs 2 --workers 1")
        assert not Path(run, "finetune").exists() and load_bundle(run).head
    assert "--bidirectional" in cli(f"fit t.csv r --from {models['bert']} --bidirectional", 2)
    assert "--tok hf:" in cli(f"classify {corpus.path} r --from {models['bert']}", 2)
