"""Facts as data, and the step that turns them into English.

A function under `@statement` is written as a sentence over typed facts. Calling it gives a `Statement`, which holds
only its name and those facts, and `say` makes the sentence later. The name and the parameters' names are stored in
reports and enter a finding's key, so they never change. The wording may.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeAlias

from onnxparity.findings import Statement
from onnxparity.wording import each_node_once


class Named(Protocol):
    """A node, which prints as its operator and its name."""

    @property
    def label(self) -> str: ...


Facts = ParamSpec("Facts")

# A sentence gets each node as its operator and name, and each inner statement as its own sentence.
NodeName: TypeAlias = Named | str
Nodes: TypeAlias = Iterable[NodeName]
Text: TypeAlias = Statement | str

ONE_MODEL = {"reference": "unoptimized model", "candidate": "model"}
"""What `check` calls its two sides, which are one model with its optimizations off and on."""

SENTENCES: dict[str, Callable[..., str]] = {}


def statement(sentence: Callable[Facts, str]) -> Callable[Facts, Statement]:
    """Register a sentence, and give the function that records its facts."""
    SENTENCES[sentence.__name__] = sentence

    @wraps(sentence)
    def record(*args: Facts.args, **kwargs: Facts.kwargs) -> Statement:
        return Statement(sentence.__name__, _as_data(inspect.signature(sentence).bind(*args, **kwargs).arguments))

    return record


def say(text: Any, roles: Mapping[str, str] | None = None) -> Any:
    """Turn a statement, or each one in a list, into its sentence. `roles` gives other words for a fact named `role`."""
    if not isinstance(text, Statement):
        return [say(item, roles) for item in text] if isinstance(text, list) else text
    facts = {name: say(fact, roles) for name, fact in text.facts.items()}
    if roles and facts.get("role") in roles:
        facts["role"] = roles[facts["role"]]
    return SENTENCES[text.kind](**facts)


def _as_data(fact: Any) -> Any:
    fact = fact.tolist() if hasattr(fact, "tolist") else fact
    if isinstance(fact, Statement | str | int | float | None):
        return fact
    if isinstance(fact, Mapping):
        return {name: _as_data(item) for name, item in fact.items()}
    return [_as_data(item) for item in each_node_once(fact)] if isinstance(fact, Iterable) else str(fact)
