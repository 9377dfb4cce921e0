"""The tokens of a GGUF file that begin, pad and end a text. A text ends where llama.cpp ends it."""

import gguf

from .file import File

# Files often name only one, and a model may write any of them.
_ENDS = """
    <|eot_id|> <|eot|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn>
    <|endoftext|> <|end_of_text|> <EOT> _<EOT> [EOT] [EOS] <end_of_utterance> <eos> <turn|> <|tool_response>
    <\uff5cend\u2581of\u2581sentence\uff5c> [e~[
""".encode().split()
# Each kind ends a text too. A file that does not name one has it under one of these words.
_ENDS_OF_INFILLING = {
    "fim_pad": b"<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]".split(),
    "fim_rep": b"<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>".split(),
    "fim_sep": [b"<|file_sep|>"],
}
_DEFAULT_ENDS = {"llama": 2, "gpt2": 11}  # The token that ends a text, by the kind of tokenizer.
_WORDS = {*_ENDS, b"</s>", *(word for words in _ENDS_OF_INFILLING.values() for word in words)}


def special_tokens(file: File, vocabulary_size: int) -> dict[str, int | list[int] | None]:
    """Returns the ids of these tokens as fields of a config."""

    def named(kind: str, default: int | None = None) -> int | None:
        index = file.get(f"tokenizer.ggml.{kind}_token_id", default)
        return index if type(index) is int and 0 <= index < vocabulary_size else None

    places = {
        word: index for index, word in enumerate(file.texts(gguf.Keys.Tokenizer.LIST)) if word in _WORDS
    }
    default_end = _DEFAULT_ENDS.get(str(file.get("tokenizer.ggml.model")))
    ends = [named("eos", default_end), named("eot"), named("eom")]
    # In such a chat `<|end|>` closes only one message of a turn.
    if places.keys() & {b"<|call|>", b"<|calls|>"} and places.keys() & {b"<|return|>", b"<|flush|>"}:
        places.pop(b"<|end|>", None)
    ends += (index for word, index in places.items() if word in _ENDS)
    for kind, words in _ENDS_OF_INFILLING.items():
        ends.append(named(kind, next((places[word] for word in words if word in places), None)))
    if b"</s>" in places:  # To Qwen it is an ordinary word.
        kinds = file.get(gguf.Keys.Tokenizer.TOKEN_TYPE, [])[places[b"</s>"] :][:1]
        ends += [places[b"</s>"]] * (kinds == [gguf.TokenType.CONTROL])
    found = [index for index in dict.fromkeys(ends) if index is not None]
    eos = found[0] if len(found) == 1 else found or None
    return {"bos_token_id": named("bos"), "eos_token_id": eos, "pad_token_id": named("padding")}
