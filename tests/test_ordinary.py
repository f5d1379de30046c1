"""Files as the usual tools write them. The cases hold healthy ones, and each gets a broken twin here."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import openvino
import pytest
import rewrites
import soundfile
from helpers import case, model, normal, only_finding, plain_run, saved
from onnx import numpy_helper
from onnxruntime.quantization import QuantType

from onnxparity import UsageError, compare
from onnxparity.cli.commands import app

PROMPT = "5 17 33 3 40 41 9 60"


def edit(path, change):
    proto = onnx.load(path)
    change(proto.graph)
    onnx.save(proto, path)


def change_weight(path, change, part=""):
    """Edits the largest stored tensor that has `part` in its name."""

    def changed(graph):
        named = (each for each in graph.initializer if part in each.name)
        tensor = max(named, key=lambda each: np.prod(each.dims))
        tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))

    edit(path, changed)


def turned(array):
    return np.ascontiguousarray(array[..., ::-1])


def larger(array):
    return array * np.float32(1.05)


def report_on(arguments):
    app([*arguments, "--json", "report.json"], standalone_mode=False)
    return json.loads(Path("report.json").read_bytes())


@pytest.mark.parametrize(
    ("name", "file", "change", "part"),
    [
        ("bnb4_healthy", "after.onnx", lambda scales: 2 * scales, "absmax"),
        ("float8_healthy", "after.onnx", turned, "quantized"),
        ("genai_qmoe", "after/model.onnx", turned, "down_proj.qweight"),
        ("genai_last_logits_only", "after/model.onnx", larger, "down_proj"),
        ("logits_to_keep_input", "after/model.onnx", larger, "down_proj"),
        ("litert_second_signature", "model.onnx", larger, ""),
        ("litert_signature_order", "model.onnx", larger, ""),
        ("ncnn_unused_half", "model.onnx", larger, ""),
        ("nncf_int8_healthy", "before.onnx", turned, ""),
        ("openvino_stateful", "model.onnx", larger, ""),
        ("sentence_embedding_outputs", "export/model.onnx", larger, "word"),
        ("speech_from_input_values", "export/encoder_model.onnx", turned, ""),
    ],
)
def test_a_twin_with_one_wrong_weight_fails_at_a_node(name, file, change, part):
    arguments = case(name)["args"]
    change_weight(file, change, part)
    report = report_on(arguments)
    first = report["findings"][0]
    assert report["verdict"] == "different" and first["reference_nodes"] + first["candidate_nodes"], report


def test_a_state_that_is_not_carried_fails_at_the_second_step():
    case("genai_lfm2")
    shutil.copytree("after", "forgetful")

    def forget(graph):
        writer = next(node for node in graph.node if "present.0.conv" in node.output)
        writer.output[1] = "unused"
        graph.node.append(onnx.helper.make_node("Identity", ["past.0.conv"], ["present.0.conv"], "planted"))

    edit("forgetful/model.onnx", forget)
    assert compare("after", "forgetful", prompt=PROMPT, steps=1, search="none").ok
    assert compare("after", "forgetful", prompt=PROMPT, steps=3, search="none").verdict == "different"


def test_a_windowed_cache_agrees_with_a_whole_one_and_not_with_another_window():
    case("genai_windowed_cache")

    def twin(name, **settings):
        shutil.copytree("export", name)
        proto = onnx.load(f"{name}/model.onnx")
        for attribute in next(node for node in proto.graph.node if "Attention" in node.op_type).attribute:
            if attribute.name in settings:
                attribute.i = settings[attribute.name]
        onnx.save(proto, f"{name}/model.onnx")
        return name

    assert (result := compare(twin("whole", sliding_window_cache=0), "export", prompt="5 17 33", steps=9)).ok, result
    result = compare("whole", twin("narrow", local_window_size=5), prompt="5 17 33", steps=9)
    assert "sliding window" in only_finding(result, "graph-rewrite").summary


def test_the_variants_in_an_onnx_subfolder():
    case("logits_to_keep_input")
    Path("after/onnx").mkdir()
    Path("after/model.onnx").rename("after/onnx/model.onnx")
    shutil.copy("after/onnx/model.onnx", "after/onnx/model_q4.onnx")
    change_weight("after/onnx/model_q4.onnx", larger, "down_proj")
    options = {"prompt": PROMPT, "steps": 2, "search": "none", "tokenizer": "before"}
    assert compare("before", "after", **options).ok
    assert compare("after", "after@ort:variant=q4", **options).verdict == "different"
    with pytest.raises(UsageError, match=r"no variant fp16.* q4"):
        compare("after", "after@ort:variant=fp16", **options)


def test_another_pooling_fails_on_the_sentence_alone():
    case("sentence_embedding_outputs")
    Path("source/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    result = compare("source", "export", prompt=PROMPT, search="none")
    assert [gap.name for gap in result.outputs if not gap.agrees] == ["sentence_embedding"], result


def whisper_like():
    """A folder under onnxruntime-genai's names, whose decoder likes the second of two languages best."""
    import tokenizers
    import transformers

    special = ["startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
    words = [*map(str, range(10)), *(f"<|{each}|>" for each in special)]
    Path("whisper").mkdir()
    vocabulary = tokenizers.models.WordLevel({word: place for place, word in enumerate(words)}, "0")
    tokenizers.Tokenizer(vocabulary).save("whisper/tokenizer.json")
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained("whisper")
    parts = {name: {"filename": f"{name}.onnx"} for name in ("encoder", "decoder")}
    settings = {"type": "whisper", "bos_token_id": 0, "vocab_size": 16, "is_multilingual": True, **parts}
    Path("whisper/genai_config.json").write_text(json.dumps({"model": settings}))
    hears = """(float[1,80,100] audio_features) => (float[1,1,100,80] present_key_cross_0) {
        t = Transpose<perm=[0, 2, 1]>(audio_features) present_key_cross_0 = Unsqueeze(t, one) }"""
    writes = """(int32[1,n] input_ids, float[1,1,old,80] past_key_self_0, float[1,1,100,80] past_key_cross_0)
        => (float[1,n,16] logits, float[1,1,all,80] present_key_self_0) {
        e = Gather(table, input_ids) new = Unsqueeze(e, one) present_key_self_0 = Concat<axis=2>(past_key_self_0, new)
        heard = ReduceMean<axes=[2], keepdims=0>(past_key_cross_0) h = Mul(e, heard) s = MatMul(h, w)
        logits = Add(s, liking) }"""
    weights = {"table": normal(16, 80), "w": normal(80, 16, seed=1) / 20, "liking": 9.0 * (np.arange(16) == 12)}
    saved(model(hears, one=[1]), "whisper/encoder.onnx")
    saved(model(writes, one=[1], **weights), "whisper/decoder.onnx")


def test_whisper_gets_its_task_prefix_and_its_sounds_may_lie_in_subfolders():
    whisper_like()
    Path("sounds/anna").mkdir(parents=True)
    soundfile.write("sounds/anna/1.wav", normal(8000) / 9, 16000)
    Path("sounds/transcripts.json").write_text('{"anna/1.wav": "hello"}')
    seen = []
    options = {"steps": 3, "search": "none"}
    result = compare("whisper", "whisper", "sounds", metric=lambda *given: seen.append(given[2]) or 0, **options)
    assert result.ok and result.coverage.steps == 3 and seen[0]["input_ids"][0, :4].tolist() == [10, 12, 14, 15]
    shutil.copytree("whisper", "twin")
    change_weight("twin/decoder.onnx", larger)
    only_finding(compare("whisper", "twin", "sounds", **options), "weights-differ")
    assert result.quality.metrics["wer"] == 0


def test_a_ctc_models_word_error_rate_is_of_its_transcripts():
    import transformers

    Path("ctc").mkdir()
    Path("ctc/vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3}))
    transformers.Wav2Vec2CTCTokenizer("ctc/vocab.json").save_pretrained("ctc")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("ctc")
    Path("ctc/config.json").write_text('{"architectures": ["Wav2Vec2ForCTC"]}')
    text = """(float[1,n] input_values) => (float[1,8,4] logits) {
        m = ReduceMean(input_values) s = Mul(m, tiny) logits = Add(spoken, s) }"""
    for name, frames in (("right", [2, 2, 1, 3, 0, 3, 1, 2]), ("wrong", [2, 0, 1, 3, 3, 3, 1, 2])):  # A BB A; A B A
        saved(model(text, tiny=1e-3, spoken=np.eye(4)[None, frames]), f"ctc/{name}.onnx")
    soundfile.write("a.wav", normal(8000) / 9, 16000)
    assert compare("ctc/right.onnx", "ctc/wrong.onnx", "a.wav", require="wer<=0.1").quality.metrics["wer"] == 1 / 3


def test_a_changed_activation_in_openvino_ir_is_placed():
    case("clean_openvino_ir")
    text = Path("model.xml").read_text()
    assert 'type="ReLU"' in text
    Path("model.xml").write_text(text.replace('type="ReLU"', 'type="Abs"', 1))
    finding = only_finding(compare("model.onnx", "model.xml", "inputs.npz"), "export-mistranslation")
    assert "Relu" in finding.reference_ops and "Abs" in finding.candidate_ops


def test_openvino_is_blamed_just_where_it_rounds_activations_unasked():
    """It does so beside 4-bit weights, on a CPU with VNNI."""
    proto = model("(float[8,128] x) => (float[8,64] y) { y = MatMul(x, w) }", 21, w=normal(128, 64))
    path, sample = saved(rewrites.int4(proto), "model.onnx"), {"x": normal(8, 128, seed=1)}
    theirs = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(sample)[0]
    rounds = not np.allclose(theirs, plain_run(path, sample)[0], atol=1e-3)
    assert compare(f"{path}@ort:opt=none", f"{path}@openvino:group_size=0", sample).ok
    result = compare(f"{path}@ort:opt=none", f"{path}@openvino", sample)
    assert [finding.cause for finding in result.findings] == ["precision"] * rounds, result


def test_an_stft_without_its_last_axis_only_gets_a_note_and_is_still_compared():
    def spectrum(step):
        text = "(float[1,64] x) => (float[1,n,9,2] y) { y = STFT(x, step, window) }"
        return model(text, step=step, window=np.hanning(16))

    result = compare(spectrum(4), spectrum(4))
    assert result.ok and any("STFT" in note for note in result.notes)
    assert compare(spectrum(4), spectrum(8)).verdict == "different"


def voice(bias=0.0):
    """Each of 64 sounds lasts as many frames as a layer says."""
    text = """(float[64,32] x) => (float[1,n] y) {
        score = MatMul(x, w) shifted = Add(score, bias) size = Abs(shifted) lasting = Ceil(size)
        frames = ReduceSum<keepdims=0>(lasting) steps = Range(zero, frames, step) row = Unsqueeze(steps, first)
        wave = Sin(row) loudness = ReduceMean<keepdims=0>(size) y = Div(wave, loudness) }"""
    return model(text, w=normal(32, 1), bias=bias, zero=0.0, step=1 / 16, first=[0])


def test_a_duration_that_rounds_the_other_way_is_a_tie_and_a_shifted_one_is_not():
    def shorter(sample):
        return len({plain_run(name, sample)[0].size for name in ("float.onnx", "int8.onnx")}) > 1

    saved(voice(), "float.onnx")
    saved(rewrites.dynamic_int8(voice(), weight_type=QuantType.QUInt8), "int8.onnx")
    sample = next(filter(shorter, ({"x": normal(64, 32, seed=seed)} for seed in range(50))))
    assert only_finding(compare("float.onnx", "int8.onnx", sample), "tie").candidate_ops == ["Ceil"]
    speech = {"task": "audio", "require": "spectral_distance<=99"}
    assert compare("float.onnx", "int8.onnx", sample, **speech).ok
    shifted = compare("float.onnx", rewrites.dynamic_int8(voice(1.5), weight_type=QuantType.QUInt8), sample, **speech)
    assert shifted.verdict == "different" and shifted.findings[0].cause != "tie"


def test_an_assignment_in_a_scripted_loop_is_placed():
    import torch

    class Rows(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

        def forward(self, x):
            h = self.first(x)
            out = h.clone()
            for row in range(h.shape[0]):
                out[row] = h[row].cumsum(0)
            return self.last(out)

    module, x = torch.jit.script(Rows().eval()), torch.randn(3, 4)
    torch.onnx.export(module, (x,), "model.onnx", dynamo=False, input_names=["x"])
    assert compare(module, "model.onnx", {"x": x.numpy()}, search="none").ok

    def drop_the_assignment(graph):
        body = next(node for node in graph.node if node.op_type == "Loop").attribute[0].g
        scatter = next(node for node in body.node if node.op_type == "ScatterND")
        scatter.CopyFrom(onnx.helper.make_node("Identity", scatter.input[:1], scatter.output))

    edit("model.onnx", drop_the_assignment)
    finding = only_finding(compare(module, "model.onnx", {"x": x.numpy()}), "export-mistranslation")
    assert "nothing for" in finding.summary and "test_ordinary.py" in finding.source, finding
