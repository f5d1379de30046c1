"""Gives a command the flags of the options that it takes, and shows them in groups."""

from collections.abc import Callable
from dataclasses import Field
from enum import StrEnum
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args, get_origin

import typer
from typer.core import TyperCommand

from onnxparity.options import GROUPS, CommandOptions, File, Option


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        left = {each.name: each for each in self.get_params(ctx)}
        arguments = " ".join(name for name, each in left.items() if name and each.param_type_name == "argument")
        for heading, names in {"Arguments": arguments, **GROUPS, "Other": " ".join(filter(None, left))}.items():
            records = [left.pop(name).get_help_record(ctx) for name in names.split() if name in left]
            if rows := list(filter(None, records)):
                with formatter.section(heading):
                    formatter.write_dl(rows)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command's first parameter gets the options. Its others are its own, and typer reads them as ever."""
    taken = list(CommandOptions.taken_by(command.__name__))

    @wraps(command)
    def parsed(**given: Any) -> None:
        values: dict[str, Any] = {}
        for each, option in taken:
            if (value := given.pop(each.name)) not in (None, []):
                parse = option.parse or (lambda value: str(value) if isinstance(value, StrEnum) else value)
                values[each.name] = parse(value)
        command(CommandOptions(**values), **given)

    _, *own = signature(command).parameters.values()
    parsed.__dict__["__signature__"] = signature(command).replace(parameters=own + [_flag(*each) for each in taken])
    return parsed


def _flag(field: Field[Any], option: Option) -> Parameter:
    kind: Any = Path | None if field.type == File else field.type
    if option.parse:
        kind = list[str] | None
    elif choices := [get_args(each) for each in (kind, *get_args(kind)) if get_origin(each) is Literal]:
        kind = cast(Any, StrEnum)(field.name, choices[0]) | None  # older releases of typer do not read a Literal
    flag = typer.Option(*option.flags, metavar=option.metavar, help=option.description, min=option.min, max=option.max)
    default = None if option.parse else field.default
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])
