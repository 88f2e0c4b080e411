"""`interrupted.py FOLDER` leaves two classifiers' runs in mid-epoch there, and the losses with which they would end.

tests/formats/2/interrupted was made by release 5fc5510, and tests/formats/3/interrupted in checkpoint format 2.
"""

import contextlib

from fastai.text.all import *
from ulmfit_dist.all import *


def finish(name: str, folder: str, *cbs: Callback) -> float:
    dls = clas_dls("long", 4)
    if name == "lstm":  # Its documents are longer than fastai's window
        learn = clas_learner(dls, config=dict(emb_sz=4, n_hid=4, n_layers=2))
    else:  # Its dropout is keyed from outside
        set_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(len(Corpus("long").vocab), 6), nn.Dropout(), nn.Linear(6, 2))
        learn = Learner(dls, model)
    learn.fit(1, 0.05, cbs=[Resumable(folder, 2), *cbs])
    return float(learn.final_record[1])


def interrupt(cb: Callback) -> None:
    if cb.iter == 2:
        raise ConnectionAbortedError("interrupted")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    rows = [("hot sun " * (i % 3) + "ab"[i % 2] + " cold rain fell" * (520 + i), "xy"[i % 2]) for i in range(20)]
    prepare_corpus(rows[:16], "long", valid=rows[16:], workers=1)
    expected = {}
    for name in "lstm", "module":
        expected[name] = finish(name, "unbroken")
        shutil.rmtree("unbroken")
        with contextlib.suppress(ConnectionAbortedError):
            finish(name, name, Callback(before_batch=interrupt))
    shutil.rmtree("long/.prepare", ignore_errors=True)
    Path("expected.json").write_text(json.dumps(expected))
