"""Texts and tables as samples: pairs, batches and lengths, in `compare` and in `sweep`."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from helpers import CASES, model, normal, only_finding, report_of, saved

from onnxparity import UsageError, compare

WORDS = "[PAD] [UNK] [SEP] cats dogs sleep bark all day why do what".split()  # noqa: SIM905
PAIRS = ["why do cats sleep\tcats sleep all day", "why do cats sleep\tdogs bark", "what do dogs do\tdogs bark all day"]
PAIRS += ["why do cats sleep\tall day", "what do dogs do\tcats"]


def scorer(name, table=None, length="t"):
    """A folder with a tokenizer, and a model that adds up a number for each token of the second text."""
    Path(name).mkdir()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(99), strict=False)), "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A [SEP]", "$A [SEP] $B:1", [("[SEP]", 2)])
    tokenizer.save(f"{name}/tokenizer.json")
    Path(name, "config.json").write_text('{"max_position_embeddings": 12}')
    inputs = ", ".join(f"int64[n,{length}] {each}" for each in ("input_ids", "attention_mask", "token_type_ids"))
    body = """counted = Mul(attention_mask, token_type_ids) weights = Cast<to=1>(counted)
        each = Gather(table, input_ids) terms = Mul(each, weights) logits = ReduceSum(terms, one)"""
    table = np.arange(12.0) if table is None else table
    return saved(model(f"({inputs}) => (float[n,1] logits) {{ {body} }}", table=table, one=[1]), f"{name}/m.onnx")


def seen_by(*sides, inputs, **options):
    samples = []
    result = compare(*sides, inputs, metric=lambda *given: samples.append(given[2]) or 0, search="none", **options)
    return result, samples


@pytest.mark.parametrize("form", ["{}", "\ufeffQuery\tPassage\r\n{}\r\n\r\n"])
def test_rerank_scores_the_documents_of_each_query_together(form):
    Path("pairs.tsv").write_bytes(form.format("\r\n".join(PAIRS)).encode())
    result, samples = seen_by(right := scorer("right"), right, inputs="pairs.tsv", task="rerank")
    assert [len(each["input_ids"]) for each in samples] == [3, 2] and result.quality.metrics["ndcg"] == 1
    assert samples[0]["token_type_ids"][1].tolist() == [0] * 5 + [1, 1, 0, 0]
    assert samples[0]["attention_mask"].sum(1).tolist() == [9, 7, 7]
    quality = compare(right, scorer("wrong", -np.arange(12.0)), "pairs.tsv", task="rerank").quality
    assert (
        quality.metrics["top1"] == 0
        and quality.metrics["ndcg"] < 0.9
        and "cats" not in json.dumps(quality.worst[0].name)
    )


def test_a_batch_size_and_a_length_and_what_is_cut_is_said():
    Path("pairs.tsv").write_text("\n".join(PAIRS))
    result, samples = seen_by(right := scorer("right"), right, inputs="pairs.tsv", batch_size=2, max_length=8)
    assert [each["input_ids"].shape for each in samples] == [(2, 8), (2, 8), (1, 6)]
    assert result.notes == ["Cut 2 texts to 8 tokens. The rest was not compared."]
    Path("long.tsv").write_text("cats\t" + "dogs " * 30)
    assert "Cut 1 text to 12 tokens" in compare(right, right, "long.tsv").notes[0]
    _, samples = seen_by(fixed := scorer("fixed", length=10), fixed, inputs="pairs.tsv")
    assert {each["input_ids"].shape for each in samples} == {(1, 10)}
    with pytest.raises(UsageError, match="a side takes only 4: --max-length"):  # an export that is frozen at its length
        compare(right, scorer("frozen", length=4), "pairs.tsv")


def test_a_tokenizer_that_misreads_only_the_second_texts_fails_in_a_sweep_too():
    Path("pairs.tsv").write_text("\n".join(PAIRS))
    right, wrong = scorer("right"), scorer("wrong")
    tokenizer = json.loads(Path("wrong/tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"all": WORDS.index("day"), "day": WORDS.index("all")}
    Path("wrong/tokenizer.json").write_text(json.dumps(tokenizer))
    only_finding(compare(right, wrong, "pairs.tsv", task="rerank"), "preprocessing")
    code, report = report_of("sweep", right, wrong, "--inputs", "pairs.tsv")
    assert (code, report["groups"][0]["finding"]["cause"]) == (1, "preprocessing")


@pytest.mark.parametrize(
    ("text", "options", "told"),
    [
        ("cats\tdogs\t1", {}, "two texts with a tab"),
        ("query\tdocument", {}, "holds no pair"),
        ("cats\tdogs", {"task": "rerank", "batch_size": 2}, "one batch of each query"),
        ("cats\tdogs", {"batch_size": 0}, "above zero"),
        ("cats\tdogs", {"require": "wer<=0.1"}, "pass WAV files"),
    ],
)
def test_what_cannot_be_meant_is_refused(text, options, told):
    Path("pairs.tsv").write_text(text)
    with pytest.raises(UsageError, match=told):
        compare(right := scorer("right"), right, "pairs.tsv", **options)


def test_a_sweep_decodes_each_prompt_and_keeps_it_out_of_the_json():
    Path("prompts.txt").write_text("5 17 33 2 40 41 9 60\n7 7 12 3 18 19\n")
    right = CASES / "language/clean_optimum_t5/export"
    arguments = "--inputs", "prompts.txt", "--steps", "4"
    code, report = report_of("sweep", right, CASES / "language/optimum_t5_cache_order/export", *arguments)
    assert (code, report["verdicts"]) == (1, {"different": 2}) and "17 33" not in json.dumps(report)
    assert report["groups"][0]["command"].endswith("--inputs prompts.txt --steps 4")
    assert report_of("sweep", right, right, *arguments)[0] == 0


def test_a_sweep_takes_a_table_row_by_row():
    rows = np.abs(normal(6, 2))
    rows[4, 1] = -1
    np.savetxt("rows.csv", rows, delimiter=",", header="a,b", comments="")
    sides = [
        saved(model(f"(float[n,2] x) => (float[n,2] y) {{ y = {op}(x) }}"), f"{op}.onnx") for op in ("Abs", "Relu")
    ]
    code, report = report_of("sweep", *sides, "--inputs", "rows.csv")
    assert (code, report["verdicts"], report["groups"][0]["worst"]) == (
        1,
        {"identical": 5, "different": 1},
        "rows.csv#5",
    )
    assert len(np.load(report["groups"][0]["command"].split()[-1])["x"]) == 1
    assert report_of("sweep", *sides, "--inputs", "rows.csv", "--batch-size", "4")[1]["total"] == 2
