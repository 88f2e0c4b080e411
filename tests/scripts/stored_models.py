"""`stored_models.py FOLDER` leaves a transformer classifier's bundle there, three exports, and their answers.

tests/formats/2/models was made by release 5fc5510, and tests/formats/5/models by 12942c0.
"""

from fastai.text.all import *
from transformers_made import make_models
from ulmfit_dist.all import *

TEXT = "sunny mild clear " * 20 + "foggy bleak damp " * 9  # Longer than the transformer's positions

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    bert = make_models(Path("made"))["bert"]
    rows = [("the day was sunny mild clear", "up"), ("the day was foggy bleak damp", "down")] * 12
    words = prepare_corpus(rows, "made/words", valid=rows[:2], workers=1)
    pieces = prepare_corpus(rows, "made/pieces", valid=rows[:2], tok=bert, workers=1)
    shape = dict(emb_sz=4, n_hid=4, n_layers=2)
    cbs = [Muon(), SampledSoftmax(5), ValidateEvery(9)]
    learners = {
        "lm": lm_learner(lm_dls(words, 4, 8), config=shape, micro_bs=2, reduce_precision="bf16", cbs=cbs),
        "masked": lm_learner(lm_dls(pieces, 4, 8), start_from=bert),
        "sequence": clas_learner(clas_dls(pieces, 8), bert),
    }
    for name, learn in learners.items():
        learn.fit(1, 1e-2)
        learn.export(f"{name}.pkl")
    bundle_from(learn).save("bundle")
    expected = {"bundle": next(predict_texts("bundle", [TEXT])), "sequence": learn.predict(TEXT)[2].tolist()}
    Path("expected.json").write_text(json.dumps(expected))
    shutil.rmtree("made")
