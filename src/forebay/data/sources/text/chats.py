"""Render a chat, and find the assistant's turns where the template does not mark them.

A turn starts where the chat before it ends, rendered with the prompt for generation, and stops
where the chat through that turn ends. Templates are programs, and may render a part of a chat
otherwise than the whole, so both ends and the turn's content are checked against the whole.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from forebay.data.sources.text.examples import Example, Message
from forebay.media.images import BadMediaError

_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Shorter content, such as "a", may be found in the template's own words by chance.
_DISTINCTIVE_LENGTH = 16
_PLACEHOLDER = "\ue000placeholder\ue001"


def template_arguments(example: Example) -> dict[str, Any]:
    given = {name: example[name] for name in ("tools", "documents") if name in example}
    return given | example.get("chat_template_kwargs", {})  # type: ignore[no-any-return]


def refused(error: Exception) -> BadMediaError:
    return BadMediaError(f"is refused by the chat template: {type(error).__name__}: {error}")


class Chat:
    """One example's messages under a tokenizer's template. Raises `BadMediaError`."""

    def __init__(self, tokenizer: Any, example: Example) -> None:
        self._tokenizer, self._arguments = tokenizer, template_arguments(example)
        self._prompt: list[Message] = example.get("prompt", [])
        self.messages: list[Message] = example.get("messages") or (
            self._prompt + example["completion"]
        )
        self.text = self._render(self.messages)
        for number, message in enumerate(self.messages):
            # Templates may drop the reasoning of earlier turns, so those are checked one by one.
            is_checked = message["role"] != "assistant" or 0 < len(self._prompt) <= number
            if is_checked and not _shows(self.text, message):
                raise BadMediaError(
                    f"has a message of the {message['role']} (number {number}, from 0) that the "
                    "chat template leaves out; give the tokenizer a template that shows it"
                )

    @property
    def is_marked(self) -> bool:
        chosen = self._arguments.get("chat_template"), self._arguments.get("tools")
        return bool(_MARK.search(self._tokenizer.get_chat_template(*chosen)))

    def _render(self, messages: list[Message], *, to_answer: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=to_answer, **self._arguments
            )
        except ImportError:
            raise
        except Exception as error:
            raise refused(error) from None
        return text

    def prompt_text(self) -> str:
        """The prompt alone. The whole chat may differ from it only after its last message."""
        text = self._render(self._prompt, to_answer=True)
        if self.text.startswith(text):
            return text
        shared = _shared_start(text, self.text)
        for message in self._prompt:
            if message["role"] != "assistant" and not _shows(shared, message):
                raise _unclear(len(self._prompt), "changes the prompt once it is answered")
        # A question that repeats an earlier one is in the shared part wherever that part ends.
        last = self._prompt[-1]["content"]
        is_long = isinstance(last, str) and len(last) >= _DISTINCTIVE_LENGTH
        if is_long and text.count(last) > shared.count(last):
            raise _unclear(len(self._prompt), "changes the prompt once it is answered")
        return text

    def assistant_spans(self) -> list[tuple[int, int]]:
        """The start and the stop in `text` of each of the assistant's turns."""
        roles = enumerate(message["role"] for message in self.messages)
        return [self._span(number) for number, role in roles if role == "assistant"]

    def _span(self, number: int) -> tuple[int, int]:
        earlier, message = self.messages[:number], self.messages[number]
        before = self._render(earlier, to_answer=True) if earlier else ""
        is_last = number + 1 == len(self.messages)
        through = self.text if is_last else self._render([*earlier, message])
        if not (self.text.startswith(before) and through.startswith(before)):
            raise _unclear(number, "renders the chat before it otherwise once it is answered")
        start = len(before)
        if not earlier or self._lacks_prompt(earlier, before):
            start = self._content_start(number, start)
        stop = len(through)
        if not self.text.startswith(through):
            stop = self._stop_of_earlier_turn(number, start, through)
        if start >= stop or not _shows(self.text[start:stop], message):
            raise _unclear(number, "leaves out or changes its content or its calls of tools")
        if is_last and not message.get("tool_calls"):
            self._check_ending(number, self.text[start:])
        return start, stop

    def _check_ending(self, number: int, turn: str) -> None:
        """Refuse what a template adds at the end of every chat, such as a header, unless it is EOS.

        What truly ends the last turn is still there when another question follows it.
        """
        answer = self.messages[number]["content"].rpartition("</think>")[2].strip()
        eos = self._tokenizer.eos_token
        if eos and turn.rstrip().endswith(eos):
            return
        longer = self._render([*self.messages, {"role": "user", "content": _PLACEHOLDER}])
        ending = turn.rpartition("</think>")[2]
        ending = ending[max(ending.find(answer), 0) :]
        rest = longer[len(self.text) - len(turn) :].partition(_PLACEHOLDER)[0]
        if not longer.startswith(self.text) and ending.strip() not in rest:
            raise _unclear(number, "adds text after the last turn")

    def _lacks_prompt(self, earlier: list[Message], before: str) -> bool:
        """Whether the template has no prompt for generation, so that a header may yet follow."""
        # If the answer itself comes next, no header does, and rendering again can be spared.
        content = self.messages[len(earlier)]["content"].strip()
        is_long = len(content) >= _DISTINCTIVE_LENGTH
        if is_long and self.text[len(before) :].lstrip().startswith(content):
            return False
        return self._render(earlier).startswith(before)

    def _content_start(self, number: int, start: int) -> int:
        """Pass over the turn's header, which is what precedes any other content in its place."""
        stand_in = {"role": "assistant", "content": _PLACEHOLDER}
        header, found, _ = self._render([*self.messages[:number], stand_in]).partition(_PLACEHOLDER)
        if found and not header[start:].strip():
            return start
        if not (found and self.text.startswith(header) and len(header) >= start):
            raise _unclear(number, "does not show where its header ends")
        return len(header)

    def _stop_of_earlier_turn(self, number: int, start: int, through: str) -> int:
        """For a template that renders the last turn in its own way, as with a closing EOS or an
        empty thought. The turn is then its bare content, and the special token that ends it."""
        message = self.messages[number]
        content, rest = message["content"].strip(), self.text[start:]
        if content and rest.lstrip().startswith(content) and not message.get("tool_calls"):
            stop = start + rest.index(content) + len(content)
            specials = "|".join(map(re.escape, self._tokenizer.get_added_vocab()))
            ending = re.match(rf"\s*(?:{specials})\s*", self.text[stop:]) if specials else None
            if ending and content + ending[0].rstrip() in through[start:]:
                return stop + ending.end()
        raise _unclear(number, "renders it otherwise once more messages follow")


def _unclear(number: int, reason: str) -> BadMediaError:
    return BadMediaError(
        f"has an assistant's message (number {number}, from 0) whose tokens cannot be found, since "
        f"the chat template {reason}; give the tokenizer a chat_template that has "
        "{% generation %} and {% endgeneration %} around the assistant's turns"
    )


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


def _shows(text: str, message: Message) -> bool:
    """Whether the text has a message's calls or else its content, apart from any reasoning."""
    if calls := message.get("tool_calls"):
        functions = [call.get("function", call) for call in calls if isinstance(call, Mapping)]
        return all(str(f.get("name", "")) in text for f in functions if isinstance(f, Mapping))
    if not isinstance(content := message["content"], str) or content in text:
        return True
    content = content.rpartition("</think>")[2]
    spellings = content, json.dumps(content, ensure_ascii=False)[1:-1], json.dumps(content)[1:-1]
    squeezed = "".join(text.split())
    return any("".join(spelling.split()) in squeezed for spelling in spellings)
