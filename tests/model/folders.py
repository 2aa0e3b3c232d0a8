"""Small model folders, with the kinds of vocabulary that models have."""

import json
from functools import lru_cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from segue_schemas.decoding import decode
from segue_schemas.request import Request
from segue_worker.model import ModelOptions, load_model
from segue_worker.model.prompts import Prompts

HI = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}[assistant]"
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
CORPUS = ["The capital of France is Paris.", "Hi there, [user] and [assistant]:\n  größer 你好 \ufffd 2024"] * 4


def byte_level():
    """As GPT-2, Llama 3 and Qwen have."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def metaspace():
    """SentencePiece, as T5 has it."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(special_tokens=SPECIAL, show_progress=False))
    return tokenizer


def byte_fallback():
    """SentencePiece, as Llama 2 and Mistral have it."""
    trained = json.loads(metaspace().to_str())["model"]
    vocabulary = trained["vocab"] | {f"<0x{byte:02X}>": len(trained["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, trained["merges"])), byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def save(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder, "config.json", model_type="llama", vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=512)
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    edit(folder, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **named)
    return folder


def edit(folder, name, **fields):
    """Sets fields of a JSON file. `...` removes one."""
    file = folder / name
    content = (json.loads(file.read_text()) if file.exists() else {}) | fields
    file.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def load(folder, **options):
    return load_model(str(folder), weights=False, options=ModelOptions(**options))


async def prepare(folder, options=None, /, **fields):
    request = decode(data := json.dumps(fields).encode(), Request)
    files = tuple((file.name, hash(file.read_bytes())) for file in sorted(folder.iterdir()) if file.is_file())
    return await _prompts(folder, files, **options or {}).prepare(request, 86400.0, size=len(data))


@lru_cache(maxsize=2)
def _prompts(folder, files, **options):
    """Reading a real tokenizer takes most of a second, so that is done again only when the `files` change."""
    return Prompts(load(folder, **options))
