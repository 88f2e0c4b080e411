"What the tests of launchers run: `train.py CORPUS RUN [FAULT]` prints the losses of one epoch."

import signal

from fastai.text.all import *
from ulmfit_dist.all import *

corpus, run, fault = (*sys.argv[1:], None)[:3]
losses = []


def after_batch(cb: Callback) -> None:
    losses.append(float(cb.loss))
    Path(f"pid{rank_distrib()}").write_text(str(os.getpid()))
    if cb.train_iter == 3 and fault == "slow":
        Path(f"waiting{rank_distrib()}").touch()
        while not Path("go").exists():
            time.sleep(0.01)
    if cb.train_iter == 3 and rank_distrib() == 1:
        if fault == "raise":
            raise RuntimeError("The second rank's own error")
        if fault == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)


if fault == "early":
    Path(f"pid{rank_distrib()}").write_text(str(os.getpid()))
    if rank_distrib() == 1:
        raise RuntimeError("The second rank's own error")
dls = lm_dls(corpus, bs=37, seq_len=30)
cbs = [Resumable(run), EncoderHandoff(f"{run}/bundle"), Callback(after_batch=after_batch)]
learn = lm_learner(dls, config=dict(emb_sz=16, n_hid=24, n_layers=2), cbs=cbs)
with learn.distrib_ctx():
    learn.fit_one_cycle(1, 1e-2)
if rank_distrib() == 0:
    print("\n" + json.dumps(losses))
