import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from fastai.text.all import (
    AWD_LSTM,
    Callback,
    SentencePieceTokenizer,
    TextDataLoaders,
    awd_lstm_lm_config,
    language_model_learner,
    load_learner,
)
from harness import MICRO, flat, gap, on_ranks, python, recorded, small_classifier, small_lm, steps, weather

from ulmfit_dist.all import (
    EncoderHandoff,
    Predictor,
    UlmfitError,
    bundle_from,
    clas_dls,
    clas_learner,
    docstrings,
    export_fastai,
    generate,
    import_fastai,
    lm_dls,
    lm_learner,
    load_bundle,
    prepare_corpus,
)
from ulmfit_dist.bundle.store import amend_head

FRAME = docstrings(per_library=60)


def outputs(encoder, ids):
    encoder.eval().reset()
    return encoder(torch.as_tensor(ids).long()[None]).detach()


@pytest.mark.full
def test_a_classifier_from_a_bundle_alone_has_the_encoder(corpus):
    lm = small_lm(corpus, cbs=EncoderHandoff("bundle"))
    steps(lm, 10)
    Path("elsewhere").mkdir()
    shutil.move("bundle", "elsewhere/moved")

    def work():
        os.chdir("elsewhere")
        reviews = prepare_corpus(FRAME, "reviews", like="moved", workers=1)
        learn = clas_learner(clas_dls(reviews), start_from="moved")
        frozen = [not p.requires_grad for p in learn.model[0].parameters()]
        return outputs(learn.model[0].module, reviews.tokenizer.encode([FRAME.text[0]])[0]), all(frozen)

    found, frozen = on_ranks(1, work)[0]
    assert gap(found, outputs(lm.model[0], corpus.tokenizer.encode([FRAME.text[0]])[0])) == 0 and frozen
    assert torch.equal(flat(small_lm(corpus, start_from="elsewhere/moved")), flat(lm))


def test_best_last_and_never_a_nan(corpus):
    def spoil(cb):
        if cb.epoch == 1:
            cb.model[1].decoder.bias.data.normal_(0, 9)

    lm = small_lm(corpus, 64, cbs=[EncoderHandoff("best", "perplexity"), EncoderHandoff("last")])
    lm.fit(2, 1e-2, cbs=Callback(before_train=spoil))
    first, second = (row[1] for row in lm.recorder.values)
    lm.model[0].encoder.weight.data.fill_(torch.nan)
    with pytest.raises(UlmfitError, match="Training diverged"):
        lm.fit(1)
    found = [small_lm(corpus, 64, start_from=name).validate()[0] for name in ("best", "last")]
    assert first < second and found == pytest.approx([first, second])


def test_an_equal_sized_vocabulary_is_matched_by_token(corpus, capsys):
    lm = small_lm(corpus)
    other = prepare_corpus(
        docstrings(["xml", "unittest", "json"]), "other", max_vocab=len(corpus.vocab) - 1, min_freq=1
    )
    assert len(other.vocab) == len(corpus.vocab) and other.vocab != corpus.vocab
    new = small_lm(other, start_from=bundle_from(lm))
    known, unknown = "return", next(token for token in other.vocab if token not in corpus.vocab)
    for old, found in zip(lm.model[1].parameters(), new.model[1].parameters()):
        assert torch.equal(found[other.vocab.index(known)], old[corpus.vocab.index(known)])
        assert torch.equal(found[other.vocab.index(unknown)], old.mean(0))
    assert "of its text" in capsys.readouterr().err


def test_what_does_not_fit_is_refused_by_name(corpus, bpe_corpus):
    bundle = bundle_from(small_lm(corpus))
    with pytest.raises(UlmfitError, match="another tokenizer.*kind is spacy in the model and bpe in the corpus"):
        small_classifier(bpe_corpus, start_from=bundle)
    with pytest.raises(UlmfitError, match="direction differs"):
        small_classifier(corpus, backwards=True, start_from=bundle)
    with pytest.raises(UlmfitError, match="architecture differs.*n_layers is 2 there and 3 here"):
        small_lm(corpus, start_from=bundle, config={"n_layers": 3})
    Path("mine").mkdir()
    Path("mine/model.safetensors").write_text("precious")
    with pytest.raises(UlmfitError, match="is not a bundle"):
        small_lm(corpus, cbs=EncoderHandoff("mine")).fit(1)


def test_a_save_that_dies_at_any_point_never_leaves_a_mixture(corpus, bpe_corpus, monkeypatch):
    old, same_kind, other_kind = (bundle_from(small_lm(text)) for text in (corpus, corpus, bpe_corpus))
    same_kind.weights["0.encoder.weight"].add_(1)
    replace = os.replace
    for new in same_kind, other_kind:
        for n in range(14):
            old.save("bundle")
            count = iter(range(n, -99, -1))
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr("os.replace", lambda *a, count=count: replace(*a) if next(count) > 0 else interrupt())
                new.save("bundle")
                interrupt()
            if new is same_kind or Path("bundle/bundle.json").exists():
                found = load_bundle("bundle")
                assert any(
                    found.vocab == whole.vocab and torch.equal(*(b.encoder["encoder.weight"] for b in (found, whole)))
                    for whole in (old, new)
                )


def interrupt():
    raise KeyboardInterrupt


def test_generating_carries_the_state_of_the_whole_prefix(corpus):
    lm = small_lm(corpus)
    steps(lm, 60, 3e-2)
    ids, banned = corpus.tokenizer.encode(["Return the"])[0].tolist(), [0, 1]
    for _ in range(12):
        logits = lm.model[1].decoder(outputs(lm.model[0], ids))[0, -1]
        ids.append(int(logits.index_fill(0, torch.tensor(banned), -torch.inf).argmax()))
    assert generate(bundle_from(lm), "Return the", 12, temperature=0) == corpus.tokenizer.decode(ids)


def stock_lm(n_hid=24, **kwargs):
    dls = TextDataLoaders.from_df(FRAME, is_lm=True, bs=8, seed=0, **kwargs)
    learn = recorded(
        language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | MICRO | {"n_hid": n_hid}, pretrained=False)
    )
    learn.fit_one_cycle(1, 1e-2) if n_hid < 100 else learn.create_opt()
    return learn


def write_stock(learn, folder, with_opt=False):
    learn.model_dir = folder
    learn.save("lstm", with_opt=with_opt)
    Path(folder, "itos.pkl").write_bytes(pickle.dumps(learn.dls.vocab))


def assert_imported(stock, source, backwards=False):
    "A learner that starts from `source` reads a text as `stock` does."
    bundle = load_bundle(source, backwards=backwards)
    corpus = prepare_corpus(FRAME, "corpus", like=bundle.tokenizer, workers=1)
    learn = lm_learner(lm_dls(corpus, 8, backwards=backwards), start_from=source)
    ids = stock.dls.test_dl([FRAME.text[3]]).items[0]
    assert corpus.tokenizer.encode([FRAME.text[3]])[0][:: -1 if backwards else 1].tolist() == ids.tolist()
    assert gap(outputs(learn.model[0], ids), outputs(stock.model[0], ids)) == 0
    return learn


def test_importing_whole_models_and_encoders(monkeypatch):
    stock = stock_lm()
    write_stock(stock, "wt103-fwd", with_opt=True)
    assert torch.equal(flat(learn := assert_imported(stock, "wt103-fwd")), flat(stock))
    monkeypatch.setattr("ulmfit_dist.bundle.loading.untar_data", lambda url, c_key: Path("wt103-fwd"))
    assert torch.equal(flat(lm_learner(learn.dls, pretrained=True)), flat(stock))
    stock.save_encoder("encoder")
    import_fastai("wt103-fwd/encoder.pth", stock.dls.vocab).save("bundle")
    assert_imported(stock, "bundle")


@pytest.mark.full
def test_importing_old_1150_wide_weights():
    write_stock(stock := stock_lm(1150), "old")
    state = torch.load("old/lstm.pth")
    state |= {
        f"0.rnns.{i}.module.weight_hh_l0": torch.zeros(1) for i in range(2)
    }  # fastai v1 kept the dropped-out copy
    torch.save(state, "old/lstm.pth", _use_new_zipfile_serialization=False)
    assert assert_imported(stock, "old").model[0].n_hid == 1150


@pytest.mark.full
def test_importing_folders_with_both_directions_and_sentencepiece():
    tok = SentencePieceTokenizer(vocab_sz=300, cache_dir="model/spm")
    learners = {"fwd": stock_lm(tok_tfm=tok)}
    learners["bwd"] = stock_lm(tok_tfm=SentencePieceTokenizer(sp_model="model/spm/spm.model"), backwards=True)
    for name, stock in learners.items():
        write_stock(stock, f"model/{name}")
        stock.save_encoder("lstm_encoder")
    for name, stock in learners.items():
        assert_imported(stock, "model", backwards=name == "bwd")


STOCK_ONLY = """
import sys; sys.modules["ulmfit_dist"] = None
from fastai.text.all import *
found = {}
for name in sys.argv[1:]:
    classifier, lm = load_learner(f"{name}/classifier/export.pkl"), load_learner(f"{name}/lm/export.pkl")
    config, vocab = json.loads(Path(f"{name}/lm/config.json").read_text()), load_pickle(f"{name}/lm/vocab.pkl")
    frame = pd.DataFrame({"text": ["Close the socket ."] * 20, "label": ["a", "b"] * 10})
    options = dict(bs=2, text_vocab=vocab, path=name)
    dls = TextDataLoaders.from_df(frame, is_lm=True, **options)
    tuned = language_model_learner(dls, AWD_LSTM, config, pretrained_fnames=["model", "vocab"], model_dir="lm")
    shape = {key: config[key] for key in ("emb_sz", "n_hid", "n_layers")}
    dls = TextDataLoaders.from_df(frame, **options)
    fresh = text_classifier_learner(dls, AWD_LSTM, config=shape, pretrained=False, model_dir="lm")
    fresh.load_encoder("encoder")
    label, _, probabilities = classifier.predict("Close the SOCKET, and log it.")
    rows = [encoder.encoder.weight[20].tolist() for encoder in (lm.model[0], tuned.model[0], fresh.model[0].module)]
    found[name] = label, probabilities.tolist(), rows, lm.predict("Close the", 2, no_bar=True)
Path("found.json").write_text(json.dumps(found))
"""


@pytest.mark.full
def test_exports_open_where_only_fastai_is(corpus):
    pieces = prepare_corpus(FRAME, "pieces", tok="sentencepiece", max_vocab=300, workers=1)
    expected = {}
    for name, text, backwards in ("words", corpus, False), ("backward", corpus, True), ("subwords", pieces, False):
        lm, classifier = small_lm(text, backwards=backwards), small_classifier(text, backwards=backwards)
        steps(classifier, 5)
        export_fastai(bundle_from(lm), f"{name}/lm")
        export_fastai(bundle_from(classifier), f"{name}/classifier")
        expected[name] = classifier.predict("Close the SOCKET, and log it."), lm.model[0].encoder.weight[20].tolist()
    python("-c", STOCK_ONLY, *expected)
    for name, (label, probabilities, rows, text) in json.loads(Path("found.json").read_text()).items():
        (our_label, _, ours), row = expected[name]
        assert label == our_label and gap(probabilities, ours) < 1e-6 and rows == [row] * 3 and text


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("kind, y_range", [("single", None), ("single", (-4, 4)), ("multi", None)])
def test_an_export_predicts_as_its_calibrated_bundle_does(kind, y_range):
    rows = [(text, [label, "any"] if kind == "multi" else label) for text, label in weather()]
    corpus = prepare_corpus(rows, "c", workers=1)
    bundle_from(small_classifier(corpus, y_range=y_range)).save("b")
    bundle_from(small_classifier(corpus, y_range=y_range, backwards=True)).save("b/backward")
    amend_head(Path("b"), {"temperature": 0.05} | ({"thresholds": [0.0, 1.0, 0.0]} if kind == "multi" else {}))
    folders = [export_fastai("b", f"stock{backwards}", backwards) for backwards in (False, True)]
    labels, _, outputs = zip(*(load_learner(folder / "export.pkl").predict("mild day") for folder in folders))
    assert gap(sum(outputs) / 2, Predictor("b").probabilities("mild day")[0]) < 1e-5
    if kind == "multi":
        assert list(labels[0]) == list(labels[1]) == Predictor("b").predict("mild day")[0]["label"] == ["any", "up"]
