"""The commands. Each parses its options, calls one job, and delivers the result."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import onnxparity
from onnxparity.cli.delivery import Delivery, show
from onnxparity.cli.options import (
    Budget,
    CaCert,
    Dims,
    Headers,
    Inputs,
    JsonFile,
    Ranges,
    SaveInput,
    Search,
    SearchDepth,
    Seed,
    Shapes,
    Timeout,
    Trust,
    assignments,
    batch_axis_of,
    hints,
    split,
)
from onnxparity.limits import DEFAULT_TIMEOUT
from onnxparity.sides.serving.address import parse_headers

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

_SIDE = "PROGRAM[@RUNTIME[:key=value,...]], such as model.onnx or model.onnx@ort:opt=none."


def _show_version(asked: bool) -> None:
    if asked:
        print(f"onnxparity {onnxparity.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A differential debugger for ONNX: whether two sides agree, where they part, why, and what to change.

    Exit codes: 0 they agree; 1 different, invalid or crashed; 2 bad usage or input; 3 inconclusive.
    """


@app.command()
def compare(
    reference: Annotated[str, Argument(help=_SIDE)],
    candidate: Annotated[str, Argument(help="The side that should compute the same.")],
    inputs: Inputs = None,
    outputs: Annotated[list[str] | None, Option(metavar="NAMES", help="Compare only these outputs.")] = None,
    pairs: Annotated[
        list[str] | None,
        Option("--map", metavar="A=B", help="Pair the reference's input or output A with the candidate's B."),
    ] = None,
    search: Search = SearchDepth.QUICK,
    seed: Seed = 0,
    atol: Annotated[
        float | None, Option(help="An absolute tolerance of your own, in place of the measured allowance.")
    ] = None,
    rtol: Annotated[float | None, Option(help="A relative tolerance of your own.")] = None,
    steps: Annotated[int, Option(min=1, help="Decode this many steps, feeding outputs back as inputs.")] = 1,
    feedback: Annotated[
        list[str] | None,
        Option(
            metavar="OUTPUT=INPUT",
            help="What to feed back; * matches the same text on both sides. Default: present.*=past_key_values.*",
        ),
    ] = None,
    dims: Dims = None,
    shapes: Shapes = None,
    ranges: Ranges = None,
    trust: Trust = False,
    headers: Headers = None,
    ca_cert: CaCert = None,
    budget: Budget = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    json: JsonFile = None,
    save_input: SaveInput = None,
) -> None:
    """Do two sides agree? If not, where and why?"""
    delivery = Delivery([reference, candidate], inputs, json, save_input)
    result = onnxparity.compare(
        reference,
        candidate,
        inputs,
        outputs=split(outputs),
        map=assignments("--map", split(pairs), str, "input=input_1"),
        search=search.value,
        seed=seed,
        steps=steps,
        feedback=assignments("--feedback", split(feedback), str, "present.*=past_key_values.*"),
        atol=atol,
        rtol=rtol,
        trust=trust,
        headers=parse_headers(headers or []),
        ca_cert=ca_cert,
        budget=budget,
        timeout=timeout,
        **hints(dims, shapes, ranges),
    )
    delivery.report(result)


@app.command()
def check(
    side: Annotated[str, Argument(help=_SIDE)],
    inputs: Inputs = None,
    search: Search = SearchDepth.QUICK,
    seed: Seed = 0,
    dims: Dims = None,
    shapes: Shapes = None,
    ranges: Ranges = None,
    trust: Trust = False,
    headers: Headers = None,
    ca_cert: CaCert = None,
    budget: Budget = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    batch_axis: Annotated[
        list[str] | None,
        Option(metavar="AXIS", help="Where the model does not name it: a position, an axis name, or INPUT=POSITION."),
    ] = None,
    triton_config: Annotated[
        Path | None, Option(metavar="FILE", help="Check this config.pbtxt against the model.")
    ] = None,
    json: JsonFile = None,
    save_input: SaveInput = None,
) -> None:
    """Does one side agree with itself?

    It should be valid, repeatable, the same with optimizations off and in a batch, and work at every size it declares.
    """
    delivery = Delivery([side], inputs, json, save_input)
    options = hints(dims, shapes, ranges)
    delivery.report(
        onnxparity.check(
            side,
            inputs,
            batch_axis=batch_axis_of(batch_axis),
            triton_config=triton_config,
            search=search.value,
            seed=seed,
            trust=trust,
            headers=parse_headers(headers or []),
            ca_cert=ca_cert,
            budget=budget,
            timeout=timeout,
            **options,
        )
    )


@app.command()
def dump(
    side: Annotated[str, Argument(help=_SIDE)],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="FILE", help="A .npz or .safetensors file. Without it, only the table is shown."
        ),
    ] = None,
    inputs: Inputs = None,
    names: Annotated[
        list[str] | None,
        Option("--name", metavar="PATTERN", help="Keep the values whose names match; * and ? are wildcards."),
    ] = None,
    ops: Annotated[
        list[str] | None, Option("--op", metavar="TYPES", help="Keep the values that these operators make.")
    ] = None,
    seed: Seed = 0,
    dims: Dims = None,
    shapes: Shapes = None,
    ranges: Ranges = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    json: JsonFile = None,
) -> None:
    """Get every inner value, by its name in the model."""
    delivery = Delivery([side], inputs, json, output)
    options = hints(dims, shapes, ranges)
    delivery.table(
        onnxparity.dump(
            side, inputs, output=output, names=names or (), ops=split(ops), seed=seed, timeout=timeout, **options
        )
    )


@app.command()
def example(folder: Annotated[Path, Argument(help="Where to write it.")] = Path("onnxparity-example")) -> None:
    """Write a small model and a faulty optimization of it, and diagnose them."""
    from onnxparity.example import write_example

    write_example(folder)
    before, after, inputs = (str(folder / name) for name in ("before.onnx", "after.onnx", "inputs.npz"))
    print(f"$ {shlex.join(['onnxparity', 'compare', before, after, '--inputs', inputs])}\n")
    show(onnxparity.compare(before, after, inputs))
