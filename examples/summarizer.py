"""From the text of a Wikipedia article to its title, on the encoder of a language model.

python -m fastai.launch --procs 2 examples/summarizer.py svwiki/ runs/lm runs/titles
"""

import argparse

from fastai.text.all import *
from ulmfit_dist.all import *


class Summarizer(nn.Module):
    "A GRU that attends to the encoder's states, and can copy a token of the text."

    def __init__(self, encoder: nn.Module, vocab_size: int, width: int = 64) -> None:
        super().__init__()
        self.encoder = encoder
        self.embedding = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.keys = nn.Conv1d(encoder.width, width, 5, padding=2)  # What follows a token tells much about it
        self.words = nn.Linear(2 * width, vocab_size)
        self.copies = nn.Linear(2 * width, 1)
        self.dropout = nn.Dropout(0.2)

    def forward(self, ids: Tensor, previous: Tensor) -> Tensor:
        keys = self.keys(self.dropout(self.encoder(ids)).transpose(1, 2))
        queries, _ = self.gru(self.embedding(previous))
        follows = F.pad(ids, (1, -1), value=-1)[:, None] == previous[..., None]  # Where a copy would go on
        attention = (queries @ keys + 2 * follows).masked_fill(~self.encoder.mask(ids)[:, None], -1e4).softmax(-1)
        features = self.dropout(torch.cat([queries, attention @ keys.transpose(1, 2)], -1))
        copies = self.copies(features).sigmoid()
        chances = (1 - copies) * self.words(features).softmax(-1)
        return chances.scatter_add(-1, ids[:, None].expand_as(attention), copies * attention).clamp(1e-9).log()


def groups(model: Summarizer) -> list[list[nn.Parameter]]:
    inside = set(model.encoder.parameters())
    return [*model.encoder.groups(), [p for p in model.parameters() if p not in inside]]


@torch.no_grad()
def summarize(learn: Learner, text: str) -> str:
    loader = learn.dls.train
    ids = torch.tensor(loader.dataset.tokenizer.encode([text])[0][None, : loader.seq_len], device=learn.dls.device)
    written = [loader.start_id]
    while len(written) < 12 and loader.end_id not in written[1:]:
        written.append(int(learn.model.eval()(ids, ids.new_tensor([written]))[0, -1].argmax()))
    return loader.dataset.tokenizer.decode(written[1:])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="documents whose first line is their title, such as a Wikipedia dump")
parser.add_argument("encoder", help="a language model's bundle or run, or hf:NAME")
parser.add_argument("run", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--random", action="store_true", help="forget what the encoder has learned, for comparison")
args = parser.parse_args()

set_seed(0)
encoder = TextEncoder(args.encoder)
if args.random:
    for parameter in encoder.module.parameters():
        nn.init.uniform_(parameter, -0.1, 0.1)
dls = pair_dls(args.source, encoder.tokenizer, seq_len=48, target_len=12, valid_pct=0.2)
model = Summarizer(encoder.module, len(encoder.tokenizer.vocab))
learn = Learner(dls, model, splitter=groups, cbs=[AccumulateGradients(8), Resumable(args.run, every_steps=20)])
with learn.distrib_ctx(), learn.no_bar():
    learn.freeze()
    learn.fit_one_cycle(1, 1e-2)
    learn.unfreeze()
    learn.fit_one_cycle(args.epochs, slice(1e-3, 5e-3))
    valid_loss = learn.validate()[0]

if rank_distrib() == 0:
    title = summarize(learn, "The black sea is a body of water between Europe and Asia.")
    print(json.dumps({"valid_loss": valid_loss, "title": title}))
