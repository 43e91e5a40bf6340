"""Decide what a row of text holds, and check it. No tokenizer is needed for this.

An *example* is a dict with `text`; or `prompt` and `completion`, both text or both messages; or
`messages`; or `input_ids` and its masks. Beside messages it may have `tools`, `documents` and
`chat_template_kwargs`.
"""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from forebay._system.terminal import some
from forebay.data.codecs.tokens import INPUT_IDS
from forebay.data.stores.token_places import FIELDS
from forebay.errors import UsageError
from forebay.media.images import BadMediaError

Example: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]

_FORMS = ("text", "completion", "messages", "conversations", INPUT_IDS)
_FOR_TEMPLATES = {"tools": list, "documents": list, "chat_template_kwargs": dict}
COLUMNS = tuple(dict.fromkeys([*_FORMS, "prompt", "system", *_FOR_TEMPLATES, *FIELDS]))
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_CHOOSE = 'fields={"text": "body"} or fields={"prompt": "question", "completion": "answer"}'


def check_fields(fields: Mapping[str, str] | None) -> None:
    if unknown := [name for name in fields or () if name not in COLUMNS]:
        raise UsageError(
            "With tokenizer=, fields says which columns are the text, the prompt and the "
            f"completion, or the messages and tools, and not {some(unknown)}.\nWrite {_CHOOSE}."
        )


def example_of(row: Mapping[str, Any], fields: Mapping[str, str] | None, place: str) -> Example:
    """Raises `BadMediaError` for a bad row, and `UsageError` for one that could mean two things."""
    columns = fields or {name: name for name in COLUMNS if name in row}
    cells = {name: _plain(row.get(column)) for name, column in columns.items()}
    cells = {name: cell for name, cell in cells.items() if cell is not None}
    forms = [name for name in _FORMS if name in cells]
    if "prompt" in cells and forms == ["text"]:
        forms.append("prompt")
    if len(forms) > 1:
        named = ["prompt", "completion"] if "completion" in forms else forms[:1]
        raise UsageError(
            f"{place} has both {forms[0]} and {forms[1]}, and either could be what to train on.\n"
            f"Choose, as in fields={named}."
        )
    if not forms:
        raise BadMediaError(
            f"has no text, prompt and completion, or messages in its columns "
            f"({some(list(map(str, row)), shown=12)}); name other columns as in {_CHOOSE}"
        )
    if forms == [INPUT_IDS]:
        return {name: cells[name] for name in FIELDS if name in cells}
    if forms == ["text"]:
        return {"text": _text("text", cells["text"])}
    example: Example
    if forms != ["completion"]:
        example = {"messages": _messages(forms[0], cells[forms[0]])}
        if not any(message["role"] == "assistant" for message in example["messages"]):
            raise BadMediaError("has no message of the assistant to train on")
    elif "prompt" not in cells:
        raise BadMediaError("has a completion and no prompt")
    elif isinstance(cells["prompt"], str):
        example = {name: _text(name, cells[name]) for name in ("prompt", "completion")}
    else:
        example = {name: _messages(name, cells[name]) for name in ("prompt", "completion")}
    return _with_context(example, cells, bool(fields), place)


def _with_context(example: Example, cells: Example, is_chosen: bool, place: str) -> Example:
    name, first = next(iter(example.items()))
    is_chat = not isinstance(first, str)
    if (system := cells.get("system")) and not (is_chat and first[0]["content"] == system):
        if not (is_chosen and is_chat and first[0]["role"] != "system"):
            added = ', and add "system" to put it before messages that have none' * is_chat
            raise UsageError(
                f"{place} has a column system, which is no part of its {name}.\n"
                f"List the columns to use in fields={added}."
            )
        first.insert(0, {"role": "system", "content": _text("system", system)})
    for name, kind in _FOR_TEMPLATES.items() if is_chat else ():
        if value := _parsed(name, cells.get(name) or None):
            if not isinstance(value, kind):
                raise BadMediaError(f"has {name} that are not a {kind.__name__}")
            example[name] = value
    return example


def _plain(cell: Any) -> Any:
    """Arrays and tensors become lists, and pandas's NaN for a missing cell becomes `None`."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return None if isinstance(cell, float) and cell != cell else cell


def _text(name: str, cell: Any) -> str:
    if not isinstance(cell, str):
        raise BadMediaError(f"has a {type(cell).__name__} as its {name}, where text belongs")
    return cell


def _parsed(name: str, cell: Any) -> Any:
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise BadMediaError(f"has plain text as its {name}, where a list belongs") from None


def _messages(name: str, cell: Any) -> list[Message]:
    cell = _parsed(name, cell)
    if not (isinstance(cell, list | tuple) and cell and all(isinstance(m, Mapping) for m in cell)):
        raise BadMediaError(f"does not have a list of dicts with a role and a content as {name}")
    return list(map(_message, cell))


def _message(given: Mapping[str, Any]) -> Message:
    message = {key: _plain(value) for key, value in given.items() if value is not None}
    if "from" in message and "role" not in message:
        speaker = str(message.pop("from"))
        message |= {"role": _SHAREGPT_ROLES.get(speaker, speaker)}
        message |= {"content": message.pop("value")} if "value" in message else {}
    if (role := message.get("role")) not in _ROLES:
        raise BadMediaError(
            f"has a message with the role {role!r:.40}, which is none of {', '.join(_ROLES)}"
        )
    for key in ("weight", "train", "loss") if role == "assistant" else ():
        if message.get(key, 1) != 1:
            raise BadMediaError(
                f"gives an assistant's message the {key} {message[key]!r:.20}, but all of them are "
                "trained alike; put the turns that are not to be trained in a prompt"
            )
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise BadMediaError("has a message with a part that is not text, such as an image")
        content = "".join(_text("content", part.get("text")) for part in content)
    if content is None:
        raise BadMediaError(f"has a message of the {role} with no content")
    is_result = role in ("tool", "ipython") and isinstance(content, Mapping)
    return message | {"content": content if is_result else _text("content", content)}
