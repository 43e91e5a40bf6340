"""Turn batches of examples into token ids, and decide which tokens are trained.

The rules are those of TRL's `SFTTrainer`. Text and completions end with one EOS. A completion
starts at the first token that differs from those of the prompt alone, so a token that merges
across the prompt's end is trained.
"""

import importlib
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay.data.codecs.tokens import IGNORED, INPUT_IDS, LABELS, token_spec
from forebay.data.format.manifest import digest
from forebay.data.sources.text.chats import Chat, refused, template_arguments
from forebay.data.sources.text.examples import Example
from forebay.errors import UsageError
from forebay.media.images import BadMediaError


class Tokens(NamedTuple):
    """One sample's ids, and for each whether it is trained."""

    ids: Array
    is_trained: Array


class _Request(NamedTuple):
    """What to tokenize for one example. With neither a prompt nor spans, all of it is trained."""

    text: str
    adds_specials: bool = False
    prompt: str | None = None
    spans: list[tuple[int, int]] | None = None


def _load(name: str) -> Any:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise UsageError("A tokenizer needs transformers.\nInstall forebay[hf].") from None
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"Could not load the tokenizer {name}: {reason}.\n"
            "Give a model's name on the Hugging Face Hub, or a folder from save_pretrained."
        ) from None


class Encoder:
    """A tokenizer of transformers, or the name of one. `encode` runs on many threads."""

    def __init__(self, given: Any) -> None:
        tokenizer = _load(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
        if not all(hasattr(tokenizer, name) for name in ("get_vocab", "apply_chat_template")):
            raise UsageError(
                "tokenizer must be a tokenizer of transformers, or the name or folder of one, not "
                f"a {type(given).__name__}.\nOf a processor, pass its .tokenizer. Wrap one from "
                "the package tokenizers in transformers.PreTrainedTokenizerFast."
            )
        self._tokenizer, self._eos_id = tokenizer, tokenizer.eos_token_id
        self._bos, self._eos = tokenizer.bos_token, tokenizer.eos_token
        pad_id = self._eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        if pad_id is None:
            raise UsageError(
                "The tokenizer has no token to pad with.\nSet its pad_token or its eos_token."
            )
        # This call also turns off any truncation and padding, which threads could not do safely.
        probe = tokenizer([self._eos or ""], return_special_tokens_mask=True)
        # The id alone would not tell: some tokenizers, such as OPT's, put EOS before the text.
        is_last_added = probe["special_tokens_mask"][0][-1:] == [1]
        self._appends_eos = is_last_added and probe[INPUT_IDS][0][-1] == self._eos_id
        vocabulary = sorted((number, token) for token, number in tokenizer.get_vocab().items())
        self._most_id = vocabulary[-1][0]
        self._added_ids = set(tokenizer.get_added_vocab().values())
        meaning = digest(json.dumps([vocabulary, self._eos_id]).encode())
        self.spec = token_spec("uint16" if self._most_id < 1 << 16 else "uint32", meaning, pad_id)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.init_kwargs]
        facts = [meaning, rules, tokenizer.chat_template, tokenizer.special_tokens_map]
        facts.append(tokenizer.split_special_tokens)
        self.fingerprint = digest(json.dumps(facts, sort_keys=True, default=str).encode())
        """A digest of all that decides the tokens of an example."""

    def check(self, example: Example) -> None:
        """Raise if the tokenizer lacks what every example of this form needs."""
        if INPUT_IDS in example:
            return
        if not _is_chat(example):
            if self._eos is None:
                raise UsageError("The tokenizer has no token to end a text with.\nSet eos_token.")
        elif not self._tokenizer.chat_template:
            raise UsageError(
                "The samples are chats, and the tokenizer has no chat template.\n"
                "Use the tokenizer of an instruction-tuned model, or set its chat_template."
            )

    def encode(self, examples: list[Example]) -> list[Tokens | BadMediaError]:
        results: dict[int, Tokens | BadMediaError] = {}
        plain: dict[bool, dict[int, _Request]] = {}
        marked: dict[str, dict[int, Example]] = {}
        for at, example in enumerate(examples):
            try:
                if INPUT_IDS in example:
                    results[at] = self._given_tokens(example)
                elif request := self._request(example):
                    plain.setdefault(request.adds_specials, {})[at] = request
                else:
                    marked.setdefault(json.dumps(template_arguments(example)), {})[at] = example
            except BadMediaError as problem:
                results[at] = problem
        for requests in plain.values():
            results |= _each(self._encode_plain, requests)
        for chats in marked.values():
            results |= _each(self._encode_marked, chats)
        return [_checked(results[at]) for at in range(len(examples))]

    def _request(self, example: Example) -> _Request | None:
        """Return `None` for a chat whose template marks the assistant's tokens itself."""
        if _is_chat(example):
            chat = Chat(self._tokenizer, example)
            if "prompt" in example:
                return _Request(chat.text, prompt=chat.prompt_text())
            return None if chat.is_marked else _Request(chat.text, spans=chat.assistant_spans())
        prompt, end = example.get("prompt"), example["text" if "text" in example else "completion"]
        text = (prompt or "") + end + ("" if end.endswith(self._eos) else self._eos)
        return _Request(text, not (self._bos and text.startswith(self._bos)), prompt)

    def _tokenize(self, texts: list[str], adds_specials: bool) -> Any:
        return self._tokenizer(
            texts,
            add_special_tokens=adds_specials,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )

    def _encode_plain(self, requests: list[_Request]) -> list[Tokens]:
        adds_specials = requests[0].adds_specials
        prompts = [request.prompt for request in requests if request.prompt is not None]
        batch = self._tokenize([request.text for request in requests] + prompts, adds_specials)
        rows = [np.array(ids, np.int64) for ids in batch[INPUT_IDS]]
        if adds_specials and self._appends_eos:
            # A text has its own EOS, after which some tokenizers, such as ByT5's, add no other.
            for at, ids in enumerate(rows):
                if at >= len(requests) or ids[-2:].tolist() == [self._eos_id] * 2:
                    rows[at] = ids[:-1]
        prompt_rows, results = iter(rows[len(requests) :]), []
        for at, (request, ids) in enumerate(zip(requests, rows, strict=False)):
            is_trained = np.full(len(ids), request.spans is None)
            if request.prompt is not None:
                is_trained[: _shared_length(ids, next(prompt_rows))] = False
            if request.spans:
                offsets = np.array(batch.encodings[at].offsets) if batch.encodings else None
                for span in request.spans:
                    is_trained[self._tokens_in(span, request.text, ids, offsets)] = True
            results.append(Tokens(ids, is_trained))
        return results

    def _tokens_in(
        self, span: tuple[int, int], text: str, ids: Array, offsets: Array | None
    ) -> Array:
        """The positions of the tokens that have any of these characters."""
        if offsets is None:  # A tokenizer that is written in Python gives none.
            before, through = self._tokenize([text[:end] for end in span], False)[INPUT_IDS]
            return np.arange(*(_shared_length(ids, np.array(part)) for part in (before, through)))
        inside = np.flatnonzero((offsets[:, 1] > span[0]) & (offsets[:, 0] < span[1]))
        # A special token of a header may swallow the spaces beside it, which are the assistant's.
        for edge in {*inside[:1].tolist(), *inside[-1:].tolist()}:
            start, stop = offsets[edge]
            is_outside = start < span[0] or stop > span[1]
            shared = text[max(start, span[0]) : min(stop, span[1])]
            if is_outside and ids.item(edge) in self._added_ids and not shared.strip():
                inside = inside[inside != edge]
        return inside

    def _encode_marked(self, examples: list[Example]) -> list[Tokens]:
        try:
            batch = self._tokenizer.apply_chat_template(
                [example["messages"] for example in examples],
                return_dict=True,
                return_assistant_tokens_mask=True,
                tokenizer_kwargs={"verbose": False, "return_attention_mask": False},
                **template_arguments(examples[0]),
            )
        except (ValueError, TypeError) as error:
            raise refused(error) from None
        pairs = zip(batch[INPUT_IDS], batch["assistant_masks"], strict=True)
        return [Tokens(np.array(ids, np.int64), np.array(mask, bool)) for ids, mask in pairs]

    def _given_tokens(self, example: Example) -> Tokens:
        """A sample that is tokenized already, without any padding that it has."""
        try:
            arrays = {name: np.array(values) for name, values in example.items()}
        except ValueError:
            raise BadMediaError("has lists of unequal lengths among its tokens") from None
        ids = arrays.pop(INPUT_IDS)
        for name, values in {INPUT_IDS: ids, **arrays}.items():
            if values.shape != (ids.size,) or values.dtype.kind not in "iub":
                raise BadMediaError(f"does not have one integer for each token in {name}")
        if ids.min() < 0 or ids.max() > self._most_id:
            raise BadMediaError(f"has input_ids outside the tokenizer's 0 to {self._most_id:,}")
        labels, kept = arrays.pop(LABELS, ids), arrays.pop("attention_mask", np.ones_like(ids)) != 0
        if ((labels != ids) & (labels != IGNORED) & kept).any():
            raise BadMediaError(
                "has labels that are neither its input_ids nor -100; pack those without tokenizer="
            )
        return Tokens(ids[kept], np.all([labels != IGNORED, *arrays.values()], axis=0)[kept])


def _is_chat(example: Example) -> bool:
    return "messages" in example or isinstance(example.get("prompt"), list)


def _shared_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


def _each(
    encode: Callable[[list[Any]], list[Tokens]], items: dict[int, Any]
) -> dict[int, Tokens | BadMediaError]:
    """Encode the items as one batch, or one by one to find the bad ones."""
    try:
        return dict(zip(items, encode(list(items.values())), strict=True))
    except BadMediaError as problem:
        if len(items) == 1:
            return dict.fromkeys(items, problem)
    return {at: _each(encode, {at: item})[at] for at, item in items.items()}


def _checked(result: Tokens | BadMediaError) -> Tokens | BadMediaError:
    if isinstance(result, Tokens) and not result.is_trained.any():
        return BadMediaError("has no token to train on")
    return result
