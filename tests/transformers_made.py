"Small transformers that the tests build for themselves."

import json
import shutil

import torch

from ulmfit_dist.all import docstrings


def word_tokenizer(specials, template):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel(unk_token=specials["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = [*docstrings(per_library=40).text, *["query: sunny mild clear foggy bleak damp the day was"] * 9]
    tokenizer.train_from_iterator(
        texts, trainers.WordLevelTrainer(vocab_size=300, special_tokens=list(specials.values()))
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[(name, tokenizer.token_to_id(name)) for name in template.split()[::2]]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials)


def make_models(root):
    import transformers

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
    return {name: f"hf:{root / name}" for name in ("bert", "roberta", "sentence")}


CHAT_TEMPLATE = "{{ bos_token }}{% for turn in messages %}<turn>{{ turn.role }}: {{ turn.content }}<over>{% endfor %}"


def make_chat_model(folder, texts):
    "An untrained Llama with a chat template and two stop tokens, whose tokenizer opens each text. Gives 'hf:FOLDER'."
    import tokenizers
    import transformers

    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = tokenizers.decoders.ByteLevel()
    marks, alphabet = ["<go>", "<end>", "<turn>", "<over>"], engine.pre_tokenizer.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=marks, initial_alphabet=alphabet, show_progress=False
    )
    engine.train_from_iterator(texts, trainer)
    engine.post_processor = tokenizers.processors.TemplateProcessing("<go> $A", special_tokens=[("<go>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=engine, bos_token="<go>", eos_token="<end>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    shape = dict(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.3
    )
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=48, bos_token_id=0, eos_token_id=1, **shape
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.generation_config = transformers.GenerationConfig(bos_token_id=0, eos_token_id=[1, 3])
    model.save_pretrained(folder)
    return f"hf:{folder}"
