"""The programs behind the interrupted runs and exports in tests/formats. They use public names only.

`samples.py FOLDER`, run with a release, leaves that release's samples in FOLDER. The tests finish the same runs.
"""

import contextlib
import itertools

from fastai.text.all import *
from ulmfit_dist.all import *

SHAPE = dict(emb_sz=4, n_hid=6, n_layers=2)
TEXT = "The soup was warm and the bread was fine."


def rows() -> list[tuple[str, str]]:
    words = {"good": ["warm", "fine", "fresh"], "bad": ["cold", "dry", "stale"]}
    dishes = ["soup", "bread", "tea", "rice"]
    return [
        (f"The {first} was {a} and the {second} was {b}.", label)
        for first, second in itertools.permutations(dishes, 2)
        for label in words
        for a, b in itertools.combinations(words[label], 2)
    ]


def guarded(run: str) -> list[Callback]:
    return [Resumable(run, every_steps=3), EncoderHandoff(f"{run}/bundle")]


def muon(run: str) -> Learner:
    return lm_learner(lm_dls("words", 8, 12), config=SHAPE, cbs=[Muon(), *guarded(run)])


def classifier(run: str) -> Learner:
    return clas_learner(clas_dls("words", 8), config=SHAPE, seq_len=5, lin_ftrs=[4], cbs=guarded(run))


def transformer(run: str) -> Learner:
    shape = dict(n_embd=4, n_layer=1, n_head=1, n_positions=32)
    return lm_learner(lm_dls("bytes", 8, 32), start_from="hf:gpt2", from_scratch=True, config=shape, cbs=guarded(run))


LEARNERS = {make.__name__: make for make in (muon, classifier, transformer)}


def finish(name: str, run: str) -> list[float]:
    "Run the program `name` to its end, and give its last validation scores."
    if name == "fit":
        result = fit_ulmfit(rows(), run, start_from="start", lm_epochs=2, epochs=4, bs=8, save_every=3, fast=False)
        return [result["train_loss"], result["valid_loss"]]
    learn = LEARNERS[name](run)
    with learn.distrib_ctx():
        learn.fit_one_cycle(1, 1e-2)
        learn.fit_one_cycle(2, 1e-2)
    return list(learn.final_record)


def interrupt(name: str) -> None:
    stock = Learner.one_batch

    def one_batch(learn: Learner, i: int, batch: tuple) -> None:
        if (learn.n_epoch, learn.epoch, i) == (2, 1, 4) and (name != "fit" or not isinstance(learn, LMLearner)):
            raise ConnectionAbortedError
        stock(learn, i, batch)

    Learner.one_batch = one_batch
    with contextlib.suppress(ConnectionAbortedError):
        finish(name, name)
    Learner.one_batch = stock


def predict(learn: Learner) -> object:
    set_seed(0)
    found = learn.predict(TEXT)
    return found if isinstance(found, str) else found[2].tolist()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    prepare_corpus(rows(), "words", workers=1)
    prepare_corpus(rows(), "bytes", tok="bpe", max_vocab=260, workers=1)
    bundle_from(lm_learner(lm_dls("words", 8, 12), config=SHAPE)).save("start")
    expected = {"scores": {}, "predictions": {}}
    for name in [*LEARNERS, "fit"]:
        interrupt(name)
        expected["scores"][name] = finish(name, "unbroken")
        if name in LEARNERS:
            learn = LEARNERS[name]("unbroken")
            learn.fit_one_cycle(1, 1e-2)
            learn.export(f"{name}.pkl")
            expected["predictions"][name] = predict(learn)
        shutil.rmtree("unbroken")
    for cache in list(Path().rglob(".prepare")):
        shutil.rmtree(cache)
    Path("expected.json").write_text(json.dumps(expected, indent=1))
