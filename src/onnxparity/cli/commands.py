"""The commands. Each parses its options, calls one job, and delivers the result."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import onnxparity
from onnxparity.cli.delivery import Delivery, echo, show_saved
from onnxparity.cli.options import (
    SIDE,
    Accept,
    Atol,
    Budget,
    CaCert,
    Dims,
    FixFile,
    Headers,
    HtmlFile,
    Inputs,
    JsonFile,
    Map,
    Memory,
    Outputs,
    RandomWeights,
    Ranges,
    Repro,
    Rtol,
    SaveInput,
    Search,
    SearchDepth,
    Seed,
    Shapes,
    Timeout,
    Trust,
    assignments,
    batch_axis_of,
    bytes_of,
    hints,
    names_of,
    split,
)
from onnxparity.cli.sweep import sweep
from onnxparity.limits import DEFAULT_TIMEOUT
from onnxparity.sides.serving.address import parse_headers

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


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
    reference: Annotated[str, Argument(help=SIDE)],
    candidate: Annotated[str, Argument(help="The side that should compute the same.")],
    inputs: Inputs = None,
    outputs: Outputs = None,
    pairs: Map = None,
    search: Search = SearchDepth.QUICK,
    seed: Seed = 0,
    atol: Atol = None,
    rtol: Rtol = None,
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
    memory: Memory = None,
    json: JsonFile = None,
    html: HtmlFile = None,
    repro: Repro = None,
    random_weights: RandomWeights = False,
    fix: FixFile = None,
    accept: Accept = None,
    save_input: SaveInput = None,
) -> None:
    """Do two sides agree? If not, where and why?"""
    delivery = Delivery([reference, candidate], inputs, json, save_input, (html, fix), repro, accept)
    delivery.report(
        onnxparity.compare,
        reference,
        candidate,
        inputs,
        outputs=split(outputs),
        map=names_of(pairs),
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
        memory=bytes_of(memory),
        accept=accept,
        html=html,
        repro=repro,
        random_weights=random_weights,
        fix=fix,
        **hints(dims, shapes, ranges),
    )


@app.command()
def check(
    side: Annotated[str, Argument(help=SIDE)],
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
    memory: Memory = None,
    batch_axis: Annotated[
        list[str] | None,
        Option(metavar="AXIS", help="Where the model does not name it: a position, an axis name, or INPUT=POSITION."),
    ] = None,
    triton_config: Annotated[
        Path | None, Option(metavar="FILE", help="Check this config.pbtxt against the model.")
    ] = None,
    json: JsonFile = None,
    html: HtmlFile = None,
    repro: Repro = None,
    random_weights: RandomWeights = False,
    fix: FixFile = None,
    accept: Accept = None,
    save_input: SaveInput = None,
) -> None:
    """Does one side agree with itself?

    It should be valid, repeatable, the same with optimizations off and in a batch, and work at every size it declares.
    """
    delivery = Delivery([side], inputs, json, save_input, (html, fix), repro, accept)
    delivery.report(
        onnxparity.check,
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
        memory=bytes_of(memory),
        accept=accept,
        html=html,
        repro=repro,
        random_weights=random_weights,
        fix=fix,
        **hints(dims, shapes, ranges),
    )


@app.command()
def dump(
    side: Annotated[str, Argument(help=SIDE)],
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
    memory: Memory = None,
    json: JsonFile = None,
) -> None:
    """Get every inner value, by its name in the model."""
    delivery = Delivery([side], inputs, json, output)
    delivery.table(
        onnxparity.dump,
        side,
        inputs,
        output=output,
        names=names or (),
        ops=split(ops),
        seed=seed,
        timeout=timeout,
        memory=bytes_of(memory),
        **hints(dims, shapes, ranges),
    )


@app.command()
def optimize(
    model: Annotated[str, Argument(help=SIDE)],
    tool: Annotated[str, Option("--with", metavar="TOOL", help="onnxscript, onnxoptimizer, onnxslim or onnxsim.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write the optimized model.")],
    inputs: Inputs = None,
    search: Search = SearchDepth.QUICK,
    seed: Seed = 0,
    atol: Atol = None,
    rtol: Rtol = None,
    dims: Dims = None,
    shapes: Shapes = None,
    ranges: Ranges = None,
    budget: Budget = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    memory: Memory = None,
    json: JsonFile = None,
    html: HtmlFile = None,
    repro: Repro = None,
    random_weights: RandomWeights = False,
) -> None:
    """Optimize a model, leaving out the passes that break it."""
    from onnxparity.jobs import optimize as job
    from onnxparity.jobs.follow_up import FollowUp
    from onnxparity.scenarios.generate import Hints
    from onnxparity.scenarios.samples import Request
    from onnxparity.verdict.tolerance import Tolerance

    Delivery([model], inputs, json, None, (output, html), repro).report(
        job.optimize,
        model,
        tool,
        output,
        Request(inputs, Hints(**hints(dims, shapes, ranges)), seed),
        search=search.value,
        tolerance=Tolerance.of(atol, rtol),
        follow_up=FollowUp(html, repro, None, random_weights),
        budget=budget,
        timeout=timeout,
        memory=bytes_of(memory),
    )


app.command()(sweep)


@app.command()
def show(report: Annotated[Path, Argument(help="A file that --json wrote.")], html: HtmlFile = None) -> None:
    """Show a saved report again, and exit as its run did."""
    show_saved(report, html)


@app.command()
def example(folder: Annotated[Path, Argument(help="Where to write it.")] = Path("onnxparity-example")) -> None:
    """Write a small model and a faulty optimization of it, and diagnose them."""
    from onnxparity.example import write_example

    write_example(folder)
    before, after, inputs = (str(folder / name) for name in ("before.onnx", "after.onnx", "inputs.npz"))
    print(f"$ {shlex.join(['onnxparity', 'compare', before, after, '--inputs', inputs])}\n")
    echo(onnxparity.compare(before, after, inputs))
