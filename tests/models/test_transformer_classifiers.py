"Classifiers from encoders, sentence encoders and causal models, all of them small and built here."

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.text.all import Callback
from harness import cli, cli_until, flat, gap, on_ranks, recorded, steps, weather
from safetensors.torch import load_file, save_file

from ulmfit_dist.all import (
    Predictor,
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
from ulmfit_dist.hf.pretrained import grow_embedding, load_transformer
from ulmfit_dist.train.runner import runner_of

pytestmark = pytest.mark.full

FRAME = docstrings(per_library=40)
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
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


def windows_of(tokenizer, text, room, prompt=""):
    "The input ids of each window of `text`."
    ids = np.array(tokenizer(text, add_special_tokens=False)["input_ids"])
    parts = np.array_split(ids, -(-len(ids) // room))
    return [tokenizer(prompt + tokenizer.decode(part), return_tensors="pt")["input_ids"] for part in parts]


@pytest.mark.parametrize("name, room", [("bert", 40), ("roberta", 38), ("gpt2", 128)])
def test_the_bundle_is_transformers_own_classifier(models, name, room):
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    learn = classifier(models[name])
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
        logits = torch.cat([model(ids).logits for ids in windows_of(tokenizer, text, room)])
        expected = logits.mean(0).softmax(-1).detach()
        assert gap(ours, expected) < 1e-5 and found["probability"] == pytest.approx(float(expected.max()), abs=1e-5)
        assert found["label"] == model.config.id2label[int(expected.argmax())]


def test_a_sentence_encoder_keeps_its_pooling_and_prompt(models):
    from transformers import AutoModel, AutoTokenizer

    steps(learn := classifier(models["sentence"]), 5)
    head = load_bundle(bundle_from(learn).save("b")).weights
    model, tokenizer = AutoModel.from_pretrained("b").eval(), AutoTokenizer.from_pretrained("b")
    for text, found in zip(TEXTS, predict_texts(load_bundle("b").save("copy"), TEXTS)):
        vectors = torch.stack([model(ids)[0][0].mean(0) for ids in windows_of(tokenizer, text, 26, "query: ")])
        expected = (vectors.mean(0) @ head["weight"].T + head["bias"]).softmax(0).detach()
        assert found["probability"] == pytest.approx(float(expected.max()), abs=1e-5)


def test_windows_train_as_autograd_would_a_few_at_a_time(models):
    rows = [(" ".join([text] * (1 + n % 20)), label) for n, (text, label) in enumerate(weather(30))]
    learn, sizes = classifier(models["sentence"], rows, micro_bs=3, config=NO_DROPOUT), []

    def compare(cb):
        assert max(sizes) == 3 * 30 and cb.xb[0].shape[1] > 60
        loss = cb.loss_func(cb.model(cb.xb[0]), *cb.yb)
        weight = cb.model.hf.get_input_embeddings().weight
        assert gap(weight.grad, torch.autograd.grad(loss, weight)[0]) < 1e-5 < weight.grad.abs().max()
        sizes.append(None)

    learn.model.hf.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
    steps(learn.add_cb(Callback(before_step=compare)), 1)
    assert sizes[-1] is None


def test_the_end_of_a_long_document_counts_but_not_in_a_bundle_without_windows(models):
    def trained(windows):
        learn = classifier(models["bert"])
        learn.model.windows = windows
        steps(learn, 5)
        return learn

    texts = ["the day was " * 300 + end * 9 for end in ("sunny ", "foggy ")]
    for learn, differs in (trained(False), False), (trained(True), True):
        first, second = Predictor(bundle_from(learn).save(f"b{differs}")).embed(texts)
        assert (gap(first, second) > 1e-4) == differs
        assert (len({found["probability"] for found in predict_texts(f"b{differs}", texts)}) == 2) == differs


def encoder_with(models, files):
    "A copy of the sentence encoder, with other JSON `files`; None leaves one out."
    shutil.copytree(models["sentence"][3:], "m")
    for name, content in files.items():
        Path("m", name).unlink() if content is None else Path("m", name).write_text(json.dumps(content))
    return "hf:m"


@pytest.mark.parametrize(
    "modes, pooled",
    [
        ({"pooling_mode_weightedmean_tokens": True}, lambda x: np.average(x, 0, np.arange(1, len(x) + 1))),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}, lambda x: [*x[0], *x.max(0)]),
        ({"pooling_mode": ["lasttoken", "mean"], "include_prompt": False}, lambda x: [*x[-1], *x[3:].mean(0)]),
    ],
)
def test_each_pooling_is_followed(models, modes, pooled):
    from transformers import AutoModel, AutoTokenizer

    bundle = bundle_from(classifier(encoder_with(models, {"1_Pooling/config.json": modes}))).save("b")
    states = AutoModel.from_pretrained("m")(
        **AutoTokenizer.from_pretrained("m")("query: mild day", return_tensors="pt")
    )
    found = Predictor(bundle).embed(["mild day", "the day was clear and mild"])[0]
    assert gap(found, np.array(pooled(states[0][0].detach().numpy()))) < 1e-5


def test_a_length_limit_in_the_tokenizers_settings_is_followed(models):
    limited = json.loads(Path(models["sentence"][3:], "tokenizer_config.json").read_text()) | {"model_max_length": 9}
    start = encoder_with(models, {"sentence_bert_config.json": None, "tokenizer_config.json": limited})
    assert classifier(start).model.max_len == 9


@pytest.mark.parametrize(
    "files, message",
    [
        ({"tokenizer.json": None, "tokenizer_config.json": None}, "tokenizer"),
        ({"tokenizer.json": None}, "tokenizer"),
        ({"1_Pooling/config.json": None}, "1_Pooling/config.json is missing"),
        ({"1_Pooling/config.json": {"pooling_mode": "attention"}}, "not supported"),
        ({"modules.json": [{"path": "1_Pooling", "type": "Pooling"}, {"path": "2", "type": "Dense"}]}, "Dense layer"),
        ({"sentence_bert_config.json": {"do_lower_case": True}}, "do_lower_case"),
    ],
)
def test_a_model_that_cannot_be_followed_is_refused(models, files, message):
    weather(20)
    start = encoder_with(models, files)
    for flag in "--from", "--teacher":
        assert message in cli(f"fit t.csv run {flag} {start} --workers 0", 2) and not Path("run/corpora").exists()


def test_a_model_whose_files_lack_its_embedding_is_refused(models):
    start = encoder_with(models, {})
    weights = {name: t.clone() for name, t in load_file("m/model.safetensors").items() if "word_embeddings" not in name}
    save_file(weights, "m/model.safetensors", {"format": "pt"})
    with pytest.raises(UlmfitError, match="lack 1 of its weights"):
        classifier(start)


def test_a_lora_bundle_of_a_bf16_model_keeps_its_small_update(models):
    from transformers import AutoModelForCausalLM

    shutil.copytree(models["gpt2"][3:], "m")
    AutoModelForCausalLM.from_pretrained(models["gpt2"][3:]).bfloat16().save_pretrained("m")
    dls = lm_dls(prepare_corpus(FRAME, "c", tok="hf:m", workers=1), 4, 16)
    steps(learn := recorded(lm_learner(dls, start_from="hf:m", lora=4)), 4, 1e-2)
    ids = torch.arange(9)[None]
    with torch.no_grad():
        assert gap(load_bundle(bundle_from(learn).save("b")).model().eval()(ids), learn.model.eval()(ids)) < 1e-6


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
    weather()
    line = f"fit t.csv {{}} --from {models[name]} --seq-len 16 --epochs 5 --lr 1e-2 --save-every 2 --workers 1"
    line += " --valid-pct 0.1"
    assert json.loads(cli(line.format("run")))["accuracy"] > 0.8 and "classifier" in cli("inspect run")
    assert (load_bundle("run/finetune").kind if Path("run/finetune").exists() else None) == kind
    for file in ["killed/finetune/curves.json"] * bool(kind) + ["killed/bundle"]:
        cli_until(file, line.format("killed"), step=2)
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


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_new_token_starts_with_the_mean_bias(models, name):
    hf = load_transformer(models[name].removeprefix("hf:"), auto="AutoModelForMaskedLM")
    n_old = hf.config.vocab_size
    hf.get_output_embeddings().bias.data.uniform_(-9, -7)
    grow_embedding(hf, n_old + 2)
    logits = hf(torch.tensor([[5, 6, 7]])).logits
    assert torch.allclose(logits[..., n_old:], logits[..., :n_old].mean(-1, keepdim=True), atol=1e-4)
    hf.save_pretrained("grown")
    assert torch.allclose(load_transformer("grown", auto="AutoModelForMaskedLM")(torch.tensor([[5, 6, 7]]))[0], logits)
