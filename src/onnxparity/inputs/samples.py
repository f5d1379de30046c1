"""Tying two sides and their inputs together. The inputs come from the user, a recording, or the signature."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice, repeat
from typing import Literal

import numpy as np

from onnxparity.errors import RunError, UsageError
from onnxparity.findings import ROLES, Coverage, Role, other_role
from onnxparity.graph.precision import quantized_nodes
from onnxparity.inputs.comparable import in_one_layout, with_same_draws, with_settled_layouts
from onnxparity.inputs.first_sample import FirstSample
from onnxparity.inputs.generate import Hints
from onnxparity.inputs.load import Files, bind, holds_pictures, load_samples
from onnxparity.inputs.roles import CalibratedRange, Roles
from onnxparity.inputs.table_variations import TableVariations, some_rows
from onnxparity.inputs.tables import Tables, names_a_table
from onnxparity.inputs.text.feeds import (
    FEATURES,
    LOGITS,
    SWITCH,
    TOKENS,
    as_exported,
    completed,
    fitted,
    has_cache,
    has_tokens,
)
from onnxparity.inputs.text.generation import generates
from onnxparity.inputs.text.prompts import Language, Prompts
from onnxparity.inputs.text.variations import Bounds, TextVariations
from onnxparity.inputs.vary import Variations
from onnxparity.limits import MAX_HELD_BYTES, MAX_VERIFIED_BYTES
from onnxparity.options import Options
from onnxparity.recordings.calls import Calls
from onnxparity.sides.parts import Playback, Table
from onnxparity.sides.pretrained.dialect import for_the_last_token, scores_only_the_last
from onnxparity.sides.side import Run, Side
from onnxparity.sides.trial import Pair, Trial, lacking_outputs, pair_inputs, pair_outputs, unchanged
from onnxparity.tensors.files import checksum
from onnxparity.tensors.values import Array, Spec, Values, cast, flatten
from onnxparity.wording import listing, quoted

_BYTES_OF_A_DICT = 1024
"""What holding a sample costs beside its arrays, so that very many tiny ones meet the limit too."""
SampleKey = tuple[int, int | str | None]
"""A sample's place among all, counted from 0, and its id if it has one."""


@dataclass(frozen=True)
class Request:
    """What the user said about inputs and outputs."""

    inputs: object
    hints: Hints
    seed: int
    names: Mapping[str, str] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    preprocess: object = None
    trust: bool = False
    key: SampleKey | None = None
    """If `inputs` is one sample of many, that by which it finds its answer in a recording."""
    batch_size: int | None = None

    @classmethod
    def of(cls, inputs: object, options: Options, sides: Sequence[Side] = ()) -> "Request":
        hints = Hints(options.dims or {}, options.shapes or {}, options.ranges or {})
        chosen = [options.outputs] if isinstance(options.outputs, str) else options.outputs
        if not all(
            each is None or (isinstance(each, int) and each > 0) for each in (options.batch_size, options.max_length)
        ):
            raise UsageError("the batch size and the length should be whole numbers above zero")
        takes_text = any(side.folder or TOKENS in side.inputs for side in sides)
        inputs = Prompts.of(inputs, options, takes_text=takes_text) or inputs
        if options.batch_size and not (inputs.texts if isinstance(inputs, Prompts) else names_a_table(inputs)):
            raise UsageError("--batch-size is for texts and tables; other samples are run as they are")
        request = cls(inputs, hints, options.seed, options.map or {}, chosen, options.preprocess, options.trust)
        return replace(request, batch_size=options.batch_size)

    @property
    def prompts(self) -> Prompts | None:
        return self.inputs if isinstance(self.inputs, Prompts) else None

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise UsageError("the seed should be a whole number, zero or more")
        if self.inputs is not None and (self.hints.dims or self.hints.shapes):
            raise UsageError("--dim and --shape refine generated inputs, so they do not go with --inputs")
        if self.preprocess and not isinstance(self.inputs, str | os.PathLike):
            raise UsageError("--preprocess is for pictures: name a file or a folder of them with --inputs")


def pair_up(reference: Side, candidate: Side, request: Request, *, as_written: bool = False) -> "Samples":
    """Read the first sample, and pair the sides' inputs and outputs. A side that declares no outputs is run for that.

    Unless `as_written`, the sides are made comparable, as `Samples.pair` says.
    """
    samples = Samples(Pair(reference, candidate, {}, {}), request)
    samples.read_first()
    samples.pair_inputs()
    samples.read_prompts()
    samples.pair_outputs()
    samples.as_given = samples.pair
    samples.notes += [note for side in samples.pair.sides for note in side.notes]
    return samples if as_written else samples.of(samples.pair, unread=True)


class Runs(dict[object, Run]):
    """The reference's runs, as many as may be held."""

    _bytes = 0

    def keep(self, key: object, run: Run) -> None:
        arrays = (*flatten(run.sample).values(), *flatten({} if run.failure else run.outputs).values())
        self._bytes += sum(each.nbytes for each in arrays)
        if self._bytes <= MAX_HELD_BYTES:
            self[key] = run


class Samples:
    """The samples of one comparison, bound to its pair of sides."""

    def __init__(self, pair: Pair, request: Request) -> None:
        self.request = request
        self.as_given = pair
        self.pair = pair
        """The sides as they are compared: with QOperator nodes spelled out, in one layout, and with the same draws."""
        self.obstacle: str | None = None
        """Why the sides cannot be given the same random numbers."""
        self.roles = Roles()
        self.language = Language(pair.sides, request.prompts, trust=request.trust)
        self.is_decoded = False
        """Whether each sample is a prompt that the sides go on from, so that only their logits are compared."""
        self.notes: list[str] = []
        self.coverage = Coverage(self.source, request.seed)
        """What was tried."""
        self.unanswered = 0
        """How many of the samples a recording has no answer to."""
        self._answered: list[SampleKey] = []
        """Beside a recording, the samples that it has answered."""
        self.reference_runs: Runs | None = None
        """Where several candidates are held against one reference."""
        self.files = Files({}, request.preprocess)
        self._held: list[Values] = []
        self._rest: Iterator[Values] = iter(())
        self._held_bytes, self._limit = 0, MAX_VERIFIED_BYTES
        self._latest: Values | None = None
        self._programs_take_wide = True
        """Whether a program is given the user's floats as they are, where the other side takes a narrower type."""

    @property
    def recordings(self) -> list[Playback]:
        return [side.recording for side in self.pair.sides if side.recording]

    @property
    def source(self) -> Literal["given", "generated", "recorded"]:
        return "given" if self.request.inputs is not None else "recorded" if self.recordings else "generated"

    def read_first(self) -> None:
        """Get the first sample, which a side that declares no inputs needs to see."""
        declared = self.pair.reference.declared_inputs or self.pair.candidate.declared_inputs
        if self.request.prompts:  # which are made to fit the inputs, once those are settled
            return
        if self.request.inputs is not None:
            inputs, self.files.wanted = self.request.inputs, declared
            if self.language.takes_pictures and holds_pictures(inputs) and not self.request.preprocess:
                self.files.preprocess = self.language.pixels
            own = next((side.table for side in self.pair.sides if side.table and side.table.columns), Table(None))
            tables = self.files.tables = Tables(declared, own.columns, self._takes_tables, self.notes, own.coded)
            tables.batch_size = self.request.batch_size
            self.files.models = [file for side in self.pair.sides for file in side.files[:1]]
            is_path = isinstance(inputs, str | os.PathLike | Calls)
            self._rest = self.files.samples(inputs) if is_path else load_samples(inputs, declared, tables)  # type: ignore[arg-type]
            self._held = list(islice(self._rest, 1))
            if not self._held:
                raise UsageError("the inputs hold no sample")
        elif self.recordings:
            self._fit("recording")
            recorded = [side for side in self.pair.sides if side.recording]
            self._held = [
                side.recording.inputs
                for side in recorded
                if side.recording and (side.recording.inputs or not side.inputs)
            ][:1]
            if not self._held:
                name = recorded[0].name
                raise UsageError(f"{name} does not hold the inputs that it was recorded on: pass them with --inputs")
        elif not declared and any(side.program and not side.folder for side in self.pair.sides):
            raise UsageError("a module does not declare the shapes of its inputs: pass them with --inputs")

    def _fit(self, having: Literal["recording", "batcher"] | None = None) -> None:
        """Fit each side, or each that has this part, to the other. A recording comes last, as it needs the other's."""
        for role in sorted(ROLES, key=lambda role: bool(self.pair.by_role[role].recording)):
            side, other = self.pair.by_role[role], self.pair.by_role[other_role(role)]
            if having is None or getattr(side, having):
                first = next(iter(self._held), None)
                self._put(
                    role, side.fitted_to(other, dict.fromkeys(self.files.fed) | first if first and side.onnx else first)
                )

    def _put(self, role: Role, side: Side) -> None:
        self.pair = self.pair.with_side(role, side)

    def pair_inputs(self) -> None:
        """Settle which input of one side is which of the other, and learn from the graphs what values suit them."""
        names, unlisted = (
            self.request.names,
            [role for role, side in self.pair.by_role.items() if side.batcher and not side.inputs],
        )
        for role, side in self.pair.by_role.items():
            if side.onnx and self._takes_tables:
                self._put(role, side.onnx.unzipped())
        self._fit()
        for role in unlisted:  # a server that lists no inputs has only --map to tell it other names
            side, new = (
                self.pair.by_role[role],
                names if role == "candidate" else {own: name for name, own in names.items()},
            )
            self._put(role, replace(side, inputs={new.get(name, name): spec for name, spec in side.inputs.items()}))
        reference, candidate = self.pair.sides
        self.pair = replace(self.pair, inputs=pair_inputs(reference, candidate, names, self.notes))
        if self.request.hints != Hints():
            self.request.hints.check(self.pair.wanted)
        for side, own in ((reference, unchanged(reference.inputs)), (candidate, self.pair.inputs)):
            if side.onnx:
                self.roles.learn(side.onnx.graph, own, thresholds=self._takes_tables)
            input_levels = side.precision.input_levels if side.precision else {}
            for name in (name for name in own if own[name] in input_levels):
                levels = input_levels[own[name]]
                self.roles.calibrated[name] = CalibratedRange.between(*map(np.array, (levels.low, levels.high, 0.0)))

    def read_prompts(self) -> None:
        """Tokenize the first prompt, or read the first recording."""

        def whole(sample: Values) -> Values:
            return fitted(sample, self.pair.wanted, self._generated.head_size)

        def scores_after(sample: Values) -> Array | None:
            answer = self._answer("reference", whole(sample))
            return None if isinstance(answer, RunError) else answer.get(LOGITS)

        def samples() -> Iterator[Values]:
            for name, sample in self.language.samples(self.pair.wanted, self.files.remarks):
                self.files.names.append(name)
                yield whole(self.language.with_task_prefix(sample, scores_after))

        if self.request.prompts:
            self._rest = samples()
            self._held = [next(self._rest)]

    @property
    def _generated(self) -> FirstSample:
        return FirstSample(self.pair, self.roles, self.language, self.request.hints, self.request.seed)

    def pair_outputs(self) -> None:
        """Settle the same for the outputs. Those of a program, or of some servers, are known only once it has run."""
        for role in ROLES:
            if not ((side := self.pair.by_role[role]).outputs or side.program or side.recording):
                self._learn_outputs(role)
        for role in (role for role, side in self.pair.by_role.items() if side.table):
            if self.pair.by_role[other_role(role)].onnx:
                theirs = partial(self._answer, other_role(role), self._small_sample())
                self._put(role, self.pair.by_role[role].beside_answer(theirs))
        if programs := [role for role, side in self.pair.by_role.items() if side.program]:
            for role in programs:
                self._run_program(role)
            self._fit("recording")
            self._name_outputs()
        self._fit("batcher")
        (reference, candidate), names = self.pair.sides, self.request.names
        is_prompt = self.request.prompts or (self.source == "generated" and self._generated.is_a_prompt)
        self.is_decoded = bool(is_prompt and set(self.request.outputs) <= {LOGITS}) and generates(
            self.pair, self.language
        )
        if self.is_decoded and (self.request.batch_size or 1) > 1:
            raise UsageError("prompts are decoded one at a time, so leave out --batch-size: the search tries batches")
        if self.is_decoded:
            self._score_the_same_positions()
        if reference.recording and reference.recording.rare and not self.request.outputs:
            raise UsageError(not_in_every_call(reference.recording.rare))
        outputs = pair_outputs(
            reference, candidate, names, [LOGITS] if self.is_decoded else self.request.outputs, self.notes
        )
        lacking = () if self.is_decoded or self.request.outputs else lacking_outputs(reference, candidate, outputs)
        self.pair = replace(self.pair, outputs=outputs, lacking=lacking)
        if any(side.layouts for side in self.pair.sides) and not self.recordings:
            self.pair = with_settled_layouts(self.pair, self._small_sample(), self.notes)

    def _score_the_same_positions(self) -> None:
        """If one decoder scores only the last position, which is all that decoding needs, have the other do so too."""
        whole = [role for role, side in self.pair.by_role.items() if not scores_only_the_last(side)]
        if len(whole) == 1 and (side := for_the_last_token(self.pair.by_role[whole[0]])):
            self._put(whole[0], side)
            self.notes.append(only_the_last(other_role(whole[0])))

    def _answer(self, role: Role, sample: Values) -> Values | RunError:
        """Get all that a side gives, before it is known what is compared."""
        side = self.pair.by_role[role]
        try:
            return side.run(
                side.feeds_from(sample, self.pair.inputs if role == "candidate" else unchanged(side.inputs))
            )
        except RunError as error:
            return error

    def _learn_outputs(self, role: Role) -> None:
        """Run a side that lists no outputs. If it fails, the other's stand in, so that the failure is a result."""
        side, answer = self.pair.by_role[role], self._answer(role, next(self.values()))
        if not isinstance(answer, RunError):
            outputs = {name: Spec(Spec.of(value).dtype) for name, value in answer.items()}
        elif not (outputs := self.pair.by_role[other_role(role)].outputs):
            raise UsageError(f"{side.name} lists no outputs, and {answer.how} on the input: {answer}")
        self._put(role, replace(side, outputs=outputs))

    def _run_program(self, role: Role) -> None:
        """Learn a program's outputs. It declares no types, so if it refuses the user's, it gets the other side's."""
        side, wanted, sample = self.pair.by_role[role], self.pair.wanted, self._small_sample()
        answer = self._answer(role, sample)
        is_wide = any(wanted[name].dtype not in (None, getattr(each, "dtype", None)) for name, each in sample.items())
        if isinstance(answer, RunError) and is_wide and self._programs_take_wide:
            self._programs_take_wide = False
            answer = self._answer(role, self._small_sample())
        if isinstance(answer, RunError):
            advice = " that was generated; pass --inputs" if self.source == "generated" else ""
            raise UsageError(f"{side.name} {answer.how} on the input{advice}:\n{answer.frames or answer}")
        # A server undoes its own reshapes by the ranks that the outputs have here.
        has_ranks, outputs = self.pair.by_role[other_role(role)].batcher, {}
        for name in side.outputs or answer:
            spec = Spec.of(answer[name])
            outputs[name] = Spec(
                spec.dtype, (None,) * len(spec.shape) if has_ranks and spec.shape is not None else None
            )
        self._put(role, replace(side, outputs=outputs))

    def _name_outputs(self) -> None:
        """Give a program's nameless outputs the other side's names, and its caches those that exports have."""
        names = self.request.names
        paired, by_hand = pair_outputs(*self.pair.sides, names, (), []), {*names, *names.values()}
        for role, theirs in zip(ROLES, (paired, {own: name for name, own in paired.items()}), strict=True):
            side = self.pair.by_role[role]
            nameless = {own: name for own, name in theirs.items() if own.startswith("arr_") and own not in by_hand}
            self._put(
                role, side.with_output_names(nameless | (as_exported(side.outputs) if self.request.prompts else {}))
            )

    @property
    def _takes_tables(self) -> bool:
        return any(side.table for side in self.pair.sides)

    def _small_sample(self) -> Values:
        """Give the first sample or, of a table, a few rows."""
        sample = next(self.values())
        return some_rows(sample, self.pair.wanted) if self._takes_tables else sample

    def of(self, pair: Pair, seed: int | None = None, *, unread: bool = False) -> "Samples":
        """The held samples, and with `unread` the others too, for these sides."""
        other = copy.copy(self)
        other.request = replace(self.request, seed=self.request.seed if seed is None else seed)
        other.as_given, other.notes, other._rest = pair, list(self.notes), self._rest if unread else iter(())
        other.coverage = Coverage(self.source, other.request.seed)
        graphs = {role: side.onnx for role, side in pair.by_role.items() if side.onnx}
        quantized = [role for role, side in graphs.items() if quantized_nodes(side.graph)]
        if len(quantized) == 1 and not self.recordings:
            pair = pair.with_side(quantized[0], graphs[quantized[0]].in_qdq_form())
        pair = in_one_layout(pair, other.notes)
        other.pair, other.obstacle = with_same_draws(pair, other.request.seed, other.notes, lambda: next(self.values()))
        return other

    def only(self, sample: Values, key: SampleKey | None = None) -> "Samples":
        """One sample in place of these, for the same sides."""
        other = copy.copy(self)
        other.request = replace(self.request, inputs=sample, hints=Hints(), preprocess=None, key=key)
        other.notes, other._held, other._rest, other._latest = [], [sample], iter(()), None
        other.coverage = Coverage("given", self.request.seed)
        return other

    def paired_with(self, candidate: Side) -> Pair:
        """The reference with another candidate that has the same outputs."""
        reference = self.as_given.reference
        candidate = candidate.fitted_to(reference, None)
        return Pair(reference, candidate, pair_inputs(reference, candidate, self.request.names, []), self.pair.outputs)

    def hold(self, limit: int = MAX_HELD_BYTES) -> None:
        """Read on and keep the samples, up to `limit` bytes, so that they can be gone through again."""
        self._limit = max(limit, self._limit)
        while self._held_bytes < self._limit and next(self._unread(), None) is not None:
            pass

    def _unread(self) -> Iterator[Values]:
        for values in self._rest:
            if self._held_bytes < self._limit:
                self._held.append(values)
                self._held_bytes += sum(getattr(value, "nbytes", 0) for value in values.values()) + _BYTES_OF_A_DICT
            yield values

    def _supplied(self) -> Iterator[Values]:
        """Yield the held samples and then the unread ones. `hold` may read on in between."""
        for index in count():
            if (values := self._held[index] if index < len(self._held) else next(self._unread(), None)) is None:
                return
            yield values

    def held_trials(self, most: int | None = None) -> list[Trial]:
        """Run both sides on the user's samples, up to `most`, and give the trials on which neither fails."""
        if self.source != "given" or self.recordings:
            return []
        self.hold(MAX_VERIFIED_BYTES)
        trials = (self._trial(self.bound(values)) for values in self._held[:most])
        return [trial for trial in trials if not trial.has_failed()]

    def feeds_of(self, role: Role, most: int) -> list[Values]:
        """Give the first samples as one side takes them."""
        side = self.pair.by_role[role]
        inputs = self.pair.inputs if role == "candidate" else unchanged(side.inputs)
        return [side.feeds_from(sample, inputs) for sample in islice(self.values(), most)]

    def name(self, number: int) -> str:
        """Name a sample, counted from 1: by its file or its call, if it has one."""
        if self.source == "recorded" and (call := self.call(number)) is not None:
            return f"call {call}"
        place = self._answered[number - 1][0] if number <= len(self._answered) else number - 1
        return self.files.names[place] if place < len(self.files.names) else f"sample {place + 1}"

    def call(self, number: int) -> int | str | None:
        """Give the id of the recorded call that a sample is, if it is one."""
        if self.source == "recorded":
            return self._answered[number - 1][1] if number <= len(self._answered) else None
        return self.files.call_ids.get(self.name(number)) if self.files.call_ids else None

    def is_new(self, trial: Trial) -> bool:
        """Whether the trial's input may be none of the held samples."""
        is_made_up = trial.origin is not None or (self.source != "generated" and not trial.given)
        return is_made_up or self._held_bytes >= self._limit

    def trials(self) -> Iterator[Trial]:
        """Run both sides on each sample in turn."""
        if self.source == "generated":
            yield self._generated.trial(self.notes)
        elif self._latest:  # a recording cannot go back
            yield self.pair.run(self._latest)
        else:
            for index, sample in enumerate(self.values()):
                self._latest = sample if self.recordings else None
                yield self._trial(sample, at_once=index == 0)

    def _trial(self, sample: Values, *, at_once: bool = False) -> Trial:
        pair, runs = self.pair, self.reference_runs
        if runs is None or self.recordings:
            return pair.run(sample, at_once=at_once)
        key = pair.reference, checksum(flatten(sample)), *pair.outputs
        if known := runs.get(key):
            return Trial(pair, known, pair.run_side("candidate", known.sample))
        runs.keep(key, (trial := pair.run(sample, at_once=at_once)).reference)
        return trial

    def values(self) -> Iterator[Values]:
        """Each sample, under the reference's names. The sides are run only to find one that can be generated."""
        if self.source == "generated":
            yield self._generated.trial(self.notes).sample
            return
        yield from map(self.bound, self._with_answers() if self.recordings else self._supplied())

    def _with_answers(self) -> Iterator[Values]:
        """Yield each sample that the recordings answer, with those turned to it."""
        self._answered, self.unanswered = [], 0
        for key, values in self._recorded() if self.source == "recorded" else self._with_keys():
            if all(each.turn_to(*key) for each in self.recordings):
                self._answered.append(key)
                yield values
            else:
                self.unanswered += 1
        if not (answered := len(self._answered)):
            raise UsageError(no_answer([id for each in self.recordings for id in each.ids]))
        is_spare = (len(each.ids) > answered if each.ids else each.turn_to(answered) for each in self.recordings)
        if not self.request.key and not self.unanswered and any(is_spare):
            self.notes.append(SPARE_RECORDINGS)

    def _with_keys(self) -> Iterator[tuple[SampleKey, Values]]:
        for place, values in enumerate(self._supplied()):
            id = self.files.id_of(self.files.names[place]) if place < len(self.files.names) else None
            yield self.request.key or (place, id), values

    def _recorded(self) -> Iterator[tuple[SampleKey, Values]]:
        """Yield the inputs that the recordings hold, those of the reference if both do."""
        leader = max(self.recordings, key=lambda each: bool(each.inputs))
        for place, id in enumerate(leader.ids or repeat(None)):
            if not leader.turn_to(place, id):
                return
            yield (place, id), leader.inputs

    def variations(self, sample: Values) -> Variations:
        wanted, seed = self.pair.wanted, self.request.seed
        if self.is_decoded and not sample.keys() & FEATURES:
            bounds = Bounds(self.language.context_length, self._generated.head_size, self.pair.padded_ends)
            return TextVariations(sample, wanted, self.roles, bounds, seed)
        if self._takes_tables:
            return TableVariations(sample, wanted, self.roles, self.request.hints, seed)
        fixed = {SWITCH, *([TOKENS] if self.is_decoded else [])}
        return Variations(sample, wanted, self.roles, self.request.hints, seed, fixed)

    def bound(self, values: Values) -> Values:
        """A user's sample under the reference's names, in the types that suit both sides."""
        wanted = self.pair.wanted
        ours, theirs = (side.onnx.defaults if side.onnx else {} for side in self.pair.sides)
        for name in (ours.keys() & theirs.keys()) - values.keys():
            if not np.array_equal(cast(ours[name], theirs[name].dtype), theirs[name]):
                raise UsageError(other_defaults(name))
        for side in self.pair.sides:
            values = side.adopt(values)
        names = {own: name for name, own in self.pair.inputs.items() if own not in wanted and name not in values}
        values = {names.get(name, name): value for name, value in values.items()}
        is_text = wanted.keys() > values.keys() and has_cache(wanted) and has_tokens(values)
        values = completed(values, wanted, self._generated.head_size) if is_text else values
        return bind(values, wanted, self.notes, self._widest)

    def _widest(self, name: str) -> int:
        """Give the bytes of the widest float that a side takes for an input. Rounding it is the other side's loss."""
        reference, candidate = self.pair.sides
        specs = reference.inputs.get(name), candidate.inputs.get(self.pair.inputs.get(name, ""))
        declared = [spec.dtype.itemsize for spec in specs if spec and spec.dtype is not None]
        undeclared = [
            side.program.widest_float
            for side in self.pair.sides
            if side.program and (self._programs_take_wide or side.table)
        ]
        return max([*declared, *undeclared], default=0)


# What the report says

SPARE_RECORDINGS = "There are more recorded outputs than inputs; the rest were not compared."


def not_in_every_call(outputs: Sequence[str]) -> str:
    return (
        f"only some of the recorded calls have {quoted(outputs)}. Use the recording as --inputs for two models, "
        "name one call, or name the other outputs with --outputs"
    )


def other_defaults(name: str) -> str:
    return (
        f'the sides have other defaults for the input "{name}", and only some samples leave it out. '
        "Compare those samples by themselves to see what that changes"
    )


def no_answer(ids: Sequence[int | str]) -> str:
    return (
        f"the recording answers none of the samples. Its ids are {listing(ids)}, and a sample goes by the id of its "
        "call, by the name of its file without the suffix, or else by its place, counted from 0"
    )


def only_the_last(role: Role) -> str:
    return f"The {role} scores only the last position of a text, so only that was compared."
