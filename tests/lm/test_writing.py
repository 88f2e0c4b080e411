"`generate`, and a tuned chat model that other people open with transformers."

import json
from pathlib import Path

import pytest
from harness import cli, python, weather
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_made import CHAT_TEMPLATE, make_chat_model

from ulmfit_dist.all import Corpus, bundle_from, generate, lm_dls, lm_learner, prepare_corpus

SENTENCE = "The ferry leaves the harbour at noon."


@pytest.fixture(scope="module", params=[False, True], ids=["forwards", "backwards"])
def parrot(request, tmp_path_factory):
    "An LSTM that has learned one sentence."
    corpus = prepare_corpus([SENTENCE] * 200, tmp_path_factory.mktemp("parrot"), valid_pct=0, workers=0)
    dls = lm_dls(corpus, 8, 12, backwards=request.param, device="cpu")
    learn = lm_learner(dls, config=dict(emb_sz=16, n_hid=32, n_layers=2), drop_mult=0)
    learn.fit(4, 2e-2)
    return bundle_from(learn)


def test_an_lstm_stops_at_the_end_of_its_text(parrot):
    prompt, rest = ("harbour at noon.", "The ferry leaves the ") if parrot.backwards else ("The ferry", SENTENCE[9:])
    assert generate(parrot, prompt, temperature=0) == SENTENCE
    assert generate(parrot, prompt, temperature=0, no_prompt=True) == rest
    assert generate(parrot, prompt, 30, temperature=0, no_stop=True).count(SENTENCE) >= 2


@pytest.mark.parametrize("prompt", ['The  "Zorblat" FERRY (no. 1999)', "the ferry ", "\tThe\nferry", ""])
def test_the_prompt_comes_back_as_it_was_typed(parrot, prompt):
    text = generate(parrot, prompt, 3, seed=0, no_stop=True)
    added = text.removesuffix(prompt) if parrot.backwards else text.removeprefix(prompt)
    assert len(text) == len(prompt) + len(added) and added.strip() and "xx" not in text


@pytest.mark.parametrize("kind", ["lstm", "llama"])
def test_top_k_top_p_and_the_repetition_penalty(corpus, kind):
    model = (
        make_chat_model("llama", [SENTENCE])
        if kind == "llama"
        else bundle_from(lm_learner(lm_dls(corpus), size="tiny"))
    )

    def written(**options):
        return generate(model, "Return the", 60, seed=1, no_stop=True, **options)

    greedy = written(temperature=0)
    assert greedy == written(top_k=1) == written(top_p=1e-4) != written()
    assert written() == written() and len(set(written(temperature=0, repetition_penalty=3))) > len(set(greedy))


@pytest.mark.parametrize("flags", ["", "--lora 2"])
def test_a_tuned_chat_model_is_the_same_in_transformers(flags):
    texts = [text for text, _ in weather(40)]
    name = make_chat_model("llama", texts)
    talks = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "fine"}]} for text in texts
    ]
    Path("t.jsonl").write_text("".join(json.dumps(talk) + "\n" for talk in talks))
    cli(f"prepare t.jsonl c --tok {name} --valid-pct 0 --workers 1")
    cli(f"lm c r --from {name} --seq-len 32 --steps 3 {flags}")
    tokenizer, model = AutoTokenizer.from_pretrained("r/bundle"), AutoModelForCausalLM.from_pretrained("r/bundle")
    assert tokenizer.chat_template == CHAT_TEMPLATE and model.generation_config.eos_token_id == [1, 3]
    rendered = tokenizer.apply_chat_template(talks[0]["messages"], tokenize=False)
    assert Corpus("c").train[0].tolist() == [*tokenizer(rendered, add_special_tokens=False).input_ids, 1]
    for prompt in "the day", "sunny":
        ids = model.generate(tokenizer(prompt, return_tensors="pt").input_ids, max_new_tokens=12, do_sample=False)
        assert generate("r", prompt, 12, temperature=0) == tokenizer.decode(ids[0], skip_special_tokens=True)


@pytest.mark.parametrize("text", ["In 1999 it cost 1,000.", "Room 10001 is sooo big", "From 2000 to 3.000 of them"])
@pytest.mark.parametrize("tok", ["spacy", "sentencepiece"])
def test_a_run_of_one_character_decodes_as_it_was_written(tok, text):
    corpus = prepare_corpus([text] * 5, "c", tok=tok, valid_pct=0, workers=0)
    assert corpus.tokenizer.decode(corpus.train[0]) == text


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.timeout(3000)
def test_smollm_tuned_with_lora_in_3_gb_answers_through_its_chat_template_and_stops():
    name = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    towns = "Ashby Brill Corfe Dent Ely Frome Goole Hythe Ilkley Jarrow".split()
    questions = "When does the ferry leave {}?", "What time is the boat from {}?", "Ferry times for {}, please."
    talks = [
        [
            {"role": "user", "content": question.format(town)},
            {"role": "assistant", "content": "At noon, from pier nine."},
        ]
        for town in towns
        for question in questions
    ]
    prepare_corpus([{"messages": talk} for talk in talks], "c", tok=name, valid_pct=0, workers=0)
    arguments = f"lm c r --from {name} --lora 8 --max-memory 3GB --bs 2 --seq-len 128 --steps 20 --lr 2e-3".split()
    python("-m", "ulmfit_dist.cli", *arguments, timeout=2400)  # A process of its own, since the budget counts all of it
    tokenizer, model = AutoTokenizer.from_pretrained("r/bundle"), AutoModelForCausalLM.from_pretrained("r/bundle")
    asked = [{"role": "user", "content": "When does the ferry leave Kendal?"}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "At noon, from pier nine.<|im_end|>"
