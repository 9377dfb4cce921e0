"""Reads what a template printed into a module, by WGSL's grammar, so layout and comments mean nothing."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from .shader import Binding, Declaration, Module

Token = tuple[str, str]  # The blank space and comments before it, and then a word or one other character.
_KEYWORDS = frozenset({"alias", "const", "fn", "override", "struct", "var"})
_HALF_TYPES = frozenset({"f16", "vec2h", "vec3h", "vec4h"})
_NESTING = {"{": 1, "(": 1, "[": 1, "}": -1, ")": -1, "]": -1}


def _is_in_word(character: str) -> bool:
    return character.isalnum() or character == "_"


@functools.lru_cache(maxsize=8192)  # Most lines come from templates that every shader includes.
def _scan(line: str, open_comments: int) -> tuple[tuple[Token, ...], str, int]:
    """The tokens of a line, what is left after them, and how many block comments are open at its end."""
    tokens, taken, at = [], 0, 0
    while at < len(line):
        pair, end = line[at : at + 2], at + 1
        if pair == "/*" or (pair == "*/" and open_comments):
            open_comments, end = open_comments + (1 if pair == "/*" else -1), at + 2
        elif pair == "//" and not open_comments:
            break
        elif not (open_comments or line[at].isspace()):
            while _is_in_word(line[at]) and _is_in_word(line[end : end + 1]):
                end += 1
            tokens.append((line[taken:at], line[at:end]))
            taken = end
        at = end
    return tuple(tokens), line[taken:], open_comments


def _tokens(text: str) -> list[Token]:
    tokens, pending, open_comments = list[Token](), "", 0
    for line in text.splitlines(keepends=True):
        found, rest, open_comments = _scan(line, open_comments)
        if found:
            tokens += (pending + found[0][0], found[0][1]), *found[1:]
        pending = rest if found else pending + rest
    return tokens


def _text(tokens: Iterable[Token]) -> str:
    return "".join(itertools.chain.from_iterable(tokens))


def _statements(tokens: Sequence[Token]) -> Iterator[list[Token]]:
    """Yields the statements at the top level, with whole floats as integers where only those go."""
    statement, depth, closers, previous = list[Token](), 0, list[str](), ""
    for token in tokens:
        word = token[1]
        if previous == "." and (word in ("0u", "0i") or (word == "0" and closers)):
            statement[-1:] = [("", word[1:])]
        else:
            statement.append(token)
        if word == "(" and (closers or previous == "workgroup_size"):
            closers.append(")")
        elif word == "<" and (previous == "array" or closers[-1:] == [">"]):
            closers.append(">")
        elif closers and word in (closers[-1], ";"):
            del closers[0 if word == ";" else -1 :]
        depth, previous = depth + _NESTING.get(word, 0), word
        if not depth and word in (";", "}"):
            yield statement
            statement = []
    if statement:  # The compiler will say what is wrong with it.
        yield statement


def _declared_name(words: Iterator[str]) -> str:
    next(filter(_KEYWORDS.__contains__, words), None)
    if (name := next(words, "")) == "<":  # An address space comes before the name.
        next(filter(">".__eq__, words), None)
        return next(words, "")
    return name


@functools.lru_cache(maxsize=1024)
def parse(text: str, bindings: tuple[Binding, ...]) -> Module:
    """The module of this text and these bindings. It enables `f16` if either uses that type."""
    tokens, declarations, directives, body = _tokens(text), [], set(), ""
    used = {word for _, word in itertools.chain(tokens, *(_tokens(binding.type) for binding in bindings))}
    extensions = set() if _HALF_TYPES.isdisjoint(used) else {"f16"}
    for statement in _statements(tokens):
        comment, first = statement[0]
        if first in ("enable", "requires", "diagnostic"):
            declarations.append(Declaration("", comment.rstrip(" ")))
            if first == "enable":
                extensions.update(word for _, word in statement[1:] if word not in (",", ";"))
            else:
                directives.add(first + _text(statement[1:]))
        elif (name := _declared_name(word for _, word in statement)) == "main" and not body:
            body = _text(statement)
        else:
            declarations.append(Declaration(name, _text(statement)))
    return Module(frozenset(extensions), frozenset(directives), bindings, tuple(declarations), body)


def renamed(text: str, names: Mapping[str, str]) -> str:
    """Renames, in one declaration, what the module declares. Members of structs keep their names."""
    tokens = _tokens(text)
    words = ["", *(word for _, word in tokens), ""]
    return _text(
        (space, word if before == "." or (after == ":" and words[1] == "struct") else names.get(word, word))
        for before, (space, word), after in zip(words, tokens, words[2:], strict=False)
    )


def workgroup_variables(module: Module) -> dict[str, object]:
    """Returns a key for each, which is equal only for those of one name and one type in any module."""
    texts = dict(module.declarations)

    def spelled_out(name: str, outer: frozenset[str]) -> tuple[object, ...]:
        inner = outer | {name}
        words = (word for _, word in _tokens(texts[name]))
        return tuple(spelled_out(w, inner) if w in texts and w not in inner else w for w in words)

    return {
        name: spelled_out(name, frozenset())
        for name, text in texts.items()
        if [word for _, word in _tokens(text)[:3]] == ["var", "<", "workgroup"]
    }


def without_attributes(function: str) -> str:
    """Turns an entry point into a plain function."""
    kept, depth, previous = list[Token](), 0, ["", ""]
    for space, word in _tokens(function):
        is_argument = depth > 0 or (word == "(" and previous[0] == "@")
        depth += _NESTING.get(word, 0) * is_argument
        kept.append((space, "" if is_argument or "@" in (word, previous[1]) else word))
        previous = [previous[1], word]
    return _text(kept)
