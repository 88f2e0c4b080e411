"`--from wt103`, against archives of the same layout on a server of our own."

import json
import pickle
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from fastai.data.external import URLs, fastai_cfg
from fastai.text.all import AWD_LSTM, awd_lstm_lm_config, get_language_model
from harness import MICRO, cli, weather

from ulmfit_dist.all import load_bundle

VOCAB = "xxunk xxpad xxbos xxeos xxfld xxrep xxwrep xxup xxmaj sunny foggy the day".split()


@pytest.fixture
def served(monkeypatch):
    "The embedding of each direction's model."
    embeddings = {}
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd())) as server:
        for way in "fwd", "bwd":
            (folder := Path("made", f"wt103-{way}")).mkdir(parents=True)
            model = get_language_model(AWD_LSTM, len(VOCAB), awd_lstm_lm_config | MICRO)
            torch.save(model.state_dict(), folder / f"lstm_{way}.pth")
            (folder / "itos_wt103.pkl").write_bytes(pickle.dumps(VOCAB))
            with tarfile.open(f"wt103-{way}.tgz", "w:gz") as archive:
                archive.add(folder, folder.name)
            embeddings[way] = model[0].encoder.weight.detach()
            monkeypatch.setattr(URLs, f"WT103_{way.upper()}", f"http://127.0.0.1:{server.server_port}/wt103-{way}.tgz")
        monkeypatch.setenv("FASTAI_HOME", str(Path("home").absolute()))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        fastai_cfg.cache_clear()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield embeddings
        server.shutdown()
    fastai_cfg.cache_clear()


def test_each_direction_is_downloaded_and_fine_tuned(served):
    weather(40)
    line = "fit t.csv run --from wt103 --bidirectional --lm-epochs 1 --epochs 1 --valid-pct 0.2 --workers 0"
    assert json.loads(cli(line))["backward"] and load_bundle("run").config["n_hid"] == MICRO["n_hid"]
    for way, backwards in ("fwd", False), ("bwd", True):
        bundle = load_bundle("wt103", backwards=backwards)
        assert bundle.backwards == backwards and torch.equal(bundle.encoder["encoder.weight"], served[way])


def test_a_failed_download_names_the_way_round(served):
    weather(40), Path("wt103-fwd.tgz").unlink()
    assert "pass its folder" in cli("fit t.csv run --from wt103", 2)
