"""Tokenizers that have a family's marks as tokens."""

from dataclasses import replace

from tokenizers import AddedToken, Tokenizer

from twinmac.models.text import Text


def _extended(tokenizer, words, is_special=True):
    tokenizer = Tokenizer.from_str(tokenizer)
    tokenizer.add_tokens([AddedToken(it, special=is_special, normalized=False) for it in words])
    return tokenizer.to_str()


def add_tokens(folder, words):
    path = folder / "tokenizer.json"
    path.write_text(_extended(path.read_text("utf-8"), words), "utf-8")
    return folder


def text_with(spec, template, words=(), is_special=True):
    tokenizer = _extended(spec.tokenizer, words, is_special)
    return Text(replace(spec, tokenizer=tokenizer, chat_template=template, vocab_size=None))
