"""A GGUF file's vocabulary as a tokenizer of transformers that gives llama.cpp's tokens."""

import os
from typing import Any

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from .file import File
from .pre_tokenizers import PRE_TOKENIZERS

_SPACE = "\u2581"  # It stands for a space in SentencePiece's vocabularies.
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2, "unknown": 0}, "gpt2": {"bos": 11, "eos": 11}, "gemma4": {}}
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_MATCHED_WHOLE = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED


def load_tokenizer(path: str | os.PathLike[str]) -> PreTrainedTokenizerFast:
    file = File(path)
    words, kind = _decoded(file, Keys.Tokenizer.LIST), file.get(Keys.Tokenizer.MODEL)
    if kind not in list(_DEFAULT_IDS) or not words:
        raise file.error(
            f"its tokenizer is {kind!r}, of {len(words)} words; expected one of {', '.join(_DEFAULT_IDS)}"
        )
    try:
        tokenizer, adds_bos = (
            _byte_level(file, words) if kind == "gpt2" else (_with_spaces(file, words, kind), True)
        )
    except Exception as fault:
        if type(fault) is not Exception:  # The tokenizers package raises that very class.
            raise
        raise file.error(f"its vocabulary is damaged: {fault}") from None
    tokenizer.add_tokens(_whole_tokens(file, words))
    ids = {role: file.get(f"tokenizer.ggml.{role}_token_id", _DEFAULT_IDS[kind].get(role)) for role in _ROLES}
    ids = {role: index for role, index in ids.items() if type(index) is int and 0 <= index < len(words)}
    adds = {
        "bos": kind == "gemma4" or file.get(Keys.Tokenizer.ADD_BOS, adds_bos),
        "eos": file.get(Keys.Tokenizer.ADD_EOS),
    }
    before, after = ([role] if adds[role] and role in ids else [] for role in ("bos", "eos"))
    marks = [{"id": role, "ids": [ids[role]], "tokens": [words[ids[role]]]} for role in before + after]
    tokenizer.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=marks)
    options: dict[str, Any] = {_ROLES[role]: words[index] for role, index in ids.items()}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=file.get(Keys.Tokenizer.CHAT_TEMPLATE), **options
    )


def _decoded(file: File, key: str) -> list[str]:
    return [text.decode(errors="replace") for text in file.texts(key)]


def _listed_merges(file: File) -> list[tuple[str, str]]:
    merges = _decoded(file, Keys.Tokenizer.MERGES)
    return [(merge[: (gap := merge.find(" ", 1))], merge[gap + 1 :]) for merge in merges]


def _scored_merges(file: File, words: list[str], ids: dict[str, int]) -> list[tuple[str, str]]:
    """Any two words join if they make a third, the best first. Of equals, a word grows from the left."""
    scores = file.get(Keys.Tokenizer.SCORES) or [0.0] * len(words)
    ranked = sorted(
        (-score, -cut, word[:cut], word[cut:])
        for word, score in zip(words, scores, strict=False)
        for cut in range(1, len(word))
        if word[:cut] in ids and word[cut:] in ids
    )
    return [(left, right) for _, _, left, right in ranked]


def _byte_level(file: File, words: list[str]) -> tuple[Tokenizer, bool]:
    """Returns the tokenizer, and whether texts begin with a mark unless the file says otherwise."""
    if (name := file.get(Keys.Tokenizer.PRE, "default")) not in list(PRE_TOKENIZERS):
        raise file.error(f"its pre-tokenizer is {name!r}; expected one of {', '.join(PRE_TOKENIZERS)}")
    patterns, is_like_llama3 = PRE_TOKENIZERS[name]
    ids = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(ids, _listed_merges(file), ignore_merges=is_like_llama3))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*cuts, to_bytes]),
        decoders.ByteLevel(),
    )
    return tokenizer, is_like_llama3


def _with_spaces(file: File, words: list[str], kind: str) -> Tokenizer:
    ids = {word: index for index, word in enumerate(words)}
    merges = _scored_merges(file, words, ids) if kind == "llama" else _listed_merges(file)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    adds_space = kind == "llama" and file.get(Keys.Tokenizer.ADD_PREFIX, True)
    encoding = [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding + [decoders.Strip(" ", 1, 0)] * adds_space)
    if kind == "gemma4":
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return tokenizer


def _whole_tokens(file: File, words: list[str]) -> list[AddedToken]:
    """Lists the words that are found in a text before it is cut. Phi-3's swallow the space after them."""
    name = str(file.get(Keys.General.NAME, "")).lower()
    strips, spared = "phi-3" in name or "phi3" in name, ("<unk>", "<s>", "<|endoftext|>")
    return [
        AddedToken(
            word,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=strips and word not in spared,
        )
        for word, kind in zip(words, file.get(Keys.Tokenizer.TOKEN_TYPE, []), strict=False)
        if kind in _MATCHED_WHOLE and word
    ]
