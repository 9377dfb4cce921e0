"""How each kind of byte-level vocabulary cuts a text into words, by the name that GGUF files give it."""

from typing import NamedTuple

_ENDINGS = "'(?:s|t|re|ve|m|ll|d)"
_ANY_CASE = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts what the one before it has left.
    is_like_llama3: bool = False  # A word of the vocabulary is taken whole, and a text begins with a mark.


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_ANY_CASE}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    """As in llama.cpp, a letter outside ASCII counts as of both cases."""
    upper, lower = (rf"[\p{{L}}\p{{M}}&&[^{other}]]" for other in ("a-z", "A-Z"))
    word = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_KINDS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r": PreTokenizer((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 lfm2": PreTokenizer((_by_letters(_DIGITS),), is_like_llama3=True),
    "dbrx smaug-bpe": PreTokenizer((_by_letters(_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2": PreTokenizer((_by_letters(_DIGIT),)),
    "qwen35": PreTokenizer((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), is_like_llama3=True),
    "gpt-4o llama4": PreTokenizer((_by_case(_DIGITS, f"(?:{_ANY_CASE})?"),)),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
