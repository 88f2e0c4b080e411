"""The program behind the interrupted `fit` with a teacher and folds in tests/formats. It uses public names only.

`taught.py FOLDER`, run with a release, leaves that release's sample in FOLDER. The tests finish the same run.
"""

import contextlib
import itertools

from fastai.text.all import *
from ulmfit_dist.all import *

WORDS = {"good": ["warm", "fine", "fresh"], "bad": ["cold", "dry", "stale"]}
ROWS = [
    (f"The {dish} was {a} and {b}.", label)
    for dish in ("soup", "tea")
    for label in WORDS
    for a, b in itertools.combinations(WORDS[label], 2)
]


def finish(run: str, **changes: object) -> dict:
    "Run the program to its end."
    options = dict(start_from="start", teacher="hf:teacher", lm_epochs=1, epochs=2, bs=32, save_every=3, workers=0)
    result = fit_ulmfit(ROWS, run, **options | changes)
    return {"train_loss": result["train_loss"], "documents": result["documents"], "way": result["teacher"]["way"]}


def make_teacher(folder: Path) -> None:
    "A sentence encoder with random weights."
    import tokenizers
    import transformers

    specials = dict(pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]")
    words = [*specials.values(), *"The soup tea was and .".split(), *WORDS["good"], *WORDS["bad"]]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials).save_pretrained(folder)
    shape = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=32, initializer_range=0.2, **shape)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    pooling = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    (folder / "modules.json").write_text(json.dumps([pooling]))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))


def interrupt(run: str) -> None:
    stock = Learner.one_batch

    def one_batch(learn: Learner, i: int, batch: tuple) -> None:
        if Path(learn.path) == Path(run) and i == 4:
            raise ConnectionAbortedError
        stock(learn, i, batch)

    Learner.one_batch = one_batch
    with contextlib.suppress(ConnectionAbortedError):
        finish(run)
    Learner.one_batch = stock


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    make_teacher(Path("teacher"))
    words = prepare_corpus(ROWS, "words", min_freq=1, workers=0)
    bundle_from(lm_learner(lm_dls(words, 2, 12), config=dict(emb_sz=4, n_hid=6, n_layers=2))).save("start")
    interrupt("run")
    Path("expected.json").write_text(json.dumps(finish("unbroken"), indent=1))
    for folder in ["words", "unbroken", *Path("run").rglob(".prepare")]:
        shutil.rmtree(folder)
