"Classifiers from encoders, sentence encoders and causal models, all of them small and built here."

import json
import shutil
from pathlib import Path

import pytest
import torch
from fastai.text.all import Callback
from harness import Job, cli, flat, gap, on_ranks, recorded, steps, weather
from safetensors.torch import load_file

from ulmfit_dist.all import (
    Corpus,
    Resumable,
    UlmfitError,
    bundle_from,
    clas_dls,
    clas_learner,
    docstrings,
    fit_ulmfit,
    generate,
    lm_dls,
    lm_learner,
    load_bundle,
    predict_texts,
    prepare_corpus,
)

FRAME = docstrings(per_library=40)
TEXTS = ["Close it.", "Write the record to the stream, and flush it. " * 9]


def word_tokenizer(specials, template):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel(unk_token=specials["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = [*FRAME.text, *["query: sunny mild clear foggy bleak damp the day was"] * 9]
    tokenizer.train_from_iterator(
        texts, trainers.WordLevelTrainer(vocab_size=300, special_tokens=list(specials.values()))
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[(name, tokenizer.token_to_id(name)) for name in template.split()[::2]]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials)


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_gpt2):
    import transformers

    root = tmp_path_factory.mktemp("transformers")
    shape = dict(
        vocab_size=300,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=42,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.BertForMaskedLM(transformers.BertConfig(**shape)).save_pretrained(root / "bert")
    bert = dict(pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]", mask_token="[MASK]")
    word_tokenizer(bert, "[CLS] $A [SEP]").save_pretrained(root / "bert")
    transformers.RobertaForMaskedLM(transformers.RobertaConfig(**shape)).save_pretrained(root / "roberta")
    roberta = dict(bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>", mask_token="<mask>")
    word_tokenizer(roberta, "<s> $A </s>").save_pretrained(root / "roberta")
    shutil.copytree(root / "bert", root / "sentence")
    files = {
        "modules.json": [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}],
        "sentence_bert_config.json": {"max_seq_length": 30},
    }
    files |= {
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
    }
    for name, content in files.items():
        (root / "sentence" / name).parent.mkdir(exist_ok=True)
        (root / "sentence" / name).write_text(json.dumps(content))
    return {name: f"hf:{root / name}" for name in ("bert", "roberta", "sentence")} | {"gpt2": f"hf:{tiny_gpt2}"}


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
    assert json.loads(cli(line.format("run")))["accuracy"] > 0.8 and "classifier" in cli("inspect run")
    assert (load_bundle("run/finetune").kind if Path("run/finetune").exists() else None) == kind
    for file in ["killed/finetune/curves.json"] * bool(kind) + ["killed/bundle"]:
        assert Job(1, until, file).outcomes() == [None]
    Path("killed").rename("moved")
    cli(line.format("moved"))
    assert cli("predict moved t.csv") == cli("predict run t.csv")


def test_lm_epochs_0_skips_the_language_model_and_mistakes_are_named(models, corpus):
    weather()
    for run, start in ("bert", f"--from {models['bert']}"), ("lstm", "--size tiny"):
        cli(f"fit t.csv {run} {start} --lm-epochs 0 --epochs 2 --workers 1")
        assert not Path(run, "finetune").exists() and load_bundle(run).head
    assert "--bidirectional" in cli(f"fit t.csv r --from {models['bert']} --bidirectional", 2)
    assert "--tok hf:" in cli(f"classify {corpus.path} r --from {models['bert']}", 2)


TAUGHT = "fit few.csv {} --unlabelled t.csv --teacher {} --lm-epochs 1 --epochs 4 --lr 3e-3 --save-every 9 --workers 1"


def taught_outputs(run):
    files = sorted(Path(run, "teacher/outputs").iterdir())
    return torch.cat([block for file in files for block in load_file(file).values()])


def test_a_taught_run_is_the_same_after_kills_and_close_on_two_processes(models):
    def until(file):
        import os

        from fastai.learner import Learner

        stock = Learner.one_batch
        Learner.one_batch = lambda learn, i, batch: os._exit(9) if Path(file).exists() else stock(learn, i, batch)
        cli(TAUGHT.format("killed", models["sentence"]))

    weather(180), weather(60, name="few.csv")
    result = json.loads(cli(TAUGHT.format("run", models["sentence"])))
    assert load_bundle("run").kind == "classifier" and load_bundle(result["teacher"]["bundle"]).kind == "sequence"
    assert (
        result["accuracy"] > 0.8
        and result["teacher"]["accuracy"] > 0.6
        and result["bytes"]
        and Path("run/teacher/fold2").is_dir()
    )
    labelled, text = Corpus("run/corpora/labelled"), Corpus("run/corpora/text")
    outputs = taught_outputs("run")
    known = {*labelled.train.hashes, *labelled.valid.hashes}
    assert set(labelled.valid.hashes) & set(text.train.hashes)
    asked = Corpus("run/corpora/student-text").train.hashes
    assert len(outputs) == sum(h not in known for h in asked) > 2 * len(text.train)
    for file in "teacher/fold1/curves.json", "teacher/outputs", "finetune/curves.json", "curves.json":
        assert Job(1, until, f"killed/{file}").outcomes() == [None]
    Path("killed/teacher/outputs/00000000.safetensors").write_bytes(b"")
    cli(TAUGHT.format("killed", models["sentence"]))
    assert cli("predict killed t.csv") == cli("predict run t.csv")
    shared = json.loads(on_ranks(2, lambda: cli(TAUGHT.format("shared", models["sentence"])))[0])
    assert gap(taught_outputs("shared"), outputs) < 1e-4 and shared["accuracy"] > 0.8
    # Sooner or later, rounding tips a max-pool or a ReLU, and the two students go their own ways
    curves = (json.loads(Path(run, "curves.json").read_text())["points"][:10] for run in ("run", "shared"))
    assert gap(*([loss for _, loss, _ in points] for points in curves)) < 1e-4 and "classifier" in cli("inspect run")
    assert "--teacher" in cli(TAUGHT.format("run", "none"), 2)


def test_other_teachers_and_one_that_cannot_be_had(models, monkeypatch, capsys):
    weather(100), weather(60, name="few.csv")
    first = json.loads(cli(TAUGHT.format("first", models["gpt2"])))
    assert (
        first["teacher"]["way"] == "fine-tuned"
        and json.loads(cli(TAUGHT.format("second", "first")))["teacher"]["way"] == "as given"
    )
    assert "--teacher cannot be had" in cli(TAUGHT.format("third", "hf:./nowhere"), 2)
    monkeypatch.setattr("ulmfit_dist.recipe.teacher.SHORT", "./nowhere")
    options = dict(unlabelled="t.csv", teacher="auto", size="tiny", lm_epochs=1, epochs=2, workers=1)
    alone = fit_ulmfit("few.csv", "fifth", **options)
    assert "teacher" not in alone and "without a teacher" in capsys.readouterr().err
    monkeypatch.setattr("ulmfit_dist.recipe.teacher.SHORT", models["sentence"][3:])
    assert fit_ulmfit("few.csv", "fifth", **options) == alone
