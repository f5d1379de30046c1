"""Language and speech models from their folders. Most tests plant a fault in a small export of the cases."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from helpers import CASES, chain, model, normal, only_finding, plain_run, run, saved
from onnx import helper, numpy_helper
from scipy.special import log_softmax

from onnxparity import UsageError, compare

LANGUAGE = CASES / "language"
SOURCE, GENAI = (LANGUAGE / "clean_genai_export" / name for name in ("source", "export"))
INT4, T5 = LANGUAGE / "clean_genai_int4/after", LANGUAGE / "clean_optimum_t5/export"
PROMPT = "5 17 33 2 40 41 9 60"


def edited(folder, change, file="model.onnx"):
    """A copy of a folder, in which `change` has edited one file's graph."""
    shutil.copytree(folder, "edited")
    proto = onnx.load(Path("edited", file), load_external_data=False)
    change(proto.graph)
    Path("edited", file).write_bytes(proto.SerializeToString())
    return "edited"


def attention(graph):
    return [node for node in graph.node if node.op_type == "GroupQueryAttention"]


def with_setting(folder, layers, name, value):
    def change(graph):
        for layer in layers:
            old = next(each for each in attention(graph)[layer].attribute if each.name == name)
            old.CopyFrom(helper.make_attribute(name, value))

    return edited(folder, change)


def test_one_wrong_setting_in_every_layer_is_one_finding():
    result = compare(GENAI, with_setting(GENAI, range(3), "rotary_interleaved", 1), prompt=PROMPT)
    finding = only_finding(result, "graph-rewrite")
    assert "rotary interleaving" in finding.summary and "all 3" in finding.fix.summary and finding.fix.verified


def test_a_setting_that_is_right_in_the_other_layers_is_mended_in_one():
    finding = only_finding(compare(GENAI, with_setting(GENAI, [2], "softcap", 1.0), prompt=PROMPT), "graph-rewrite")
    assert finding.candidate_nodes == ["/model/layers.2/attn/GroupQueryAttention"] and finding.fix.verified


def test_the_search_finds_a_window_that_the_steps_do_not_reach():
    result = compare(GENAI, with_setting(GENAI, [0], "local_window_size", 128), prompt=PROMPT)
    assert "sliding window" in only_finding(result, "graph-rewrite").summary
    assert result.trigger.description == "a context of 256 tokens"


def test_a_fault_beside_four_bit_weights_is_caught_at_its_step():
    lax = {"prompt": PROMPT, "require": "expected_accuracy>=0.1"}
    assert (result := compare(GENAI, INT4, **lax)).ok and result.coverage.steps == 32, result
    result = compare(GENAI, with_setting(INT4, [1], "local_window_size", 30), **lax)
    assert "sliding window" in only_finding(result, "graph-rewrite").summary and "at step" in result.summary
    shutil.rmtree("edited")
    result = compare(GENAI, with_setting(INT4, [1], "local_window_size", 4), **lax)
    assert "sliding window" in only_finding(result, "graph-rewrite").summary


def test_a_cache_that_is_written_wrong_is_blamed_where_it_is_written():
    def change(graph):
        attention(graph)[1].output[1] = "keys"
        graph.initializer.append(numpy_helper.from_array(np.float32(1.01), "factor"))
        graph.node.append(helper.make_node("Mul", ["keys", "factor"], ["present.1.key"], "planted"))

    result = compare(GENAI, edited(GENAI, change), prompt=PROMPT)
    assert "planted" in only_finding(result, "graph-rewrite").candidate_nodes and "step 1" in result.summary


def test_a_side_without_a_cache_still_tests_the_others():
    shutil.copytree(T5, "uncached", ignore=shutil.ignore_patterns("decoder_with_past*"))
    assert compare("uncached", T5, prompt=PROMPT, steps=6).ok
    result = compare("uncached", LANGUAGE / "optimum_t5_cache_order/export", prompt=PROMPT, steps=6)
    assert "own" in only_finding(result, "unexplained").summary


def test_a_folder_is_decoded_without_a_prompt_too_and_the_file_is_named():
    result = compare(T5, LANGUAGE / "optimum_t5_cache_order/export", fix="fixed.onnx")
    finding = only_finding(result, "graph-rewrite")
    assert "cache first" in finding.summary and "decoder_model_merged.onnx" in finding.details[0]
    assert finding.fix.verified and result.fix.path is None


def padded_decoder(after):
    """Each position's scores come from the tokens up to it that the mask leaves on."""
    return model(
        f"""(int64[batch,n] input_ids, int64[batch,n] attention_mask) => (float[batch,n,96] logits) {{
            e = Gather(table, input_ids) c = Cast<to=1>(attention_mask) m = Unsqueeze(c, last) kept = Mul(e, m)
            off = Sub(one, m) {after} }}""",
        table=normal(96, 96),
        last=[-1],
        axis=1,
        one=1.0,
    )


def as_folder(proto, name):
    shutil.copytree(SOURCE, name, ignore=shutil.ignore_patterns("*.safetensors"))
    return Path(saved(proto, f"{name}/model.onnx")).parent


def test_only_padded_positions_may_differ():
    right = as_folder(padded_decoder("logits = CumSum(kept, axis)"), "right")
    spare = as_folder(padded_decoder("sum = CumSum(kept, axis) logits = Add(sum, off)"), "spare")
    leaking = as_folder(padded_decoder("logits = CumSum(e, axis)"), "leaking")
    assert (result := compare(right, spare, prompt=PROMPT)).ok, result
    result = compare(right, leaking, prompt=PROMPT)
    assert "does not apply" in only_finding(result, "input-ignored").summary
    assert result.trigger.description == "left padding"


def test_a_fusion_that_takes_right_padding_only():
    before, fused = (onnx.load(LANGUAGE / "attention_head_count" / name) for name in ("before.onnx", "after.onnx"))
    for each in (each for node in fused.graph.node for each in node.attribute if each.name == "num_heads"):
        each.i = 4
    finding = only_finding(compare(before, fused), "graph-rewrite")
    assert "right padding only" in finding.summary and finding.candidate_ops == ["Attention"]
    next(each for node in fused.graph.node for each in node.attribute if each.name == "num_heads").i = 2
    ids = np.arange(8)[None]
    padded = {"input_ids": ids, "attention_mask": ids // 4, "token_type_ids": 0 * ids}
    assert "right padding only" not in compare(before, fused, padded).findings[0].summary


def test_the_kl_divergence_is_that_of_a_plain_run_on_the_forced_tokens():
    tokens = []
    result = compare(GENAI, INT4, prompt=PROMPT, metric=lambda _, __, inputs: tokens.append(inputs["input_ids"]) or 0)
    cache = {f"past_key_values.{n}.{kind}": normal(1, 1, 0, 16) for n in range(3) for kind in ("key", "value")}
    feeds = cache | {"input_ids": tokens[0], "attention_mask": np.ones_like(tokens[0])}
    ours, theirs = (log_softmax(plain_run(folder / "model.onnx", feeds)[0], -1) for folder in (GENAI, INT4))
    assert tokens[0].size == 8 + 31 and len(set(tokens[0].flat)) > 20
    assert result.quality.metrics["kl"] == pytest.approx((np.exp(ours) * (ours - theirs)).sum(-1).mean(), rel=0.02)
    low, high = result.quality.intervals["kl"]
    assert low < result.quality.metrics["kl"] < high


def test_a_fix_meets_a_bound_on_the_kl_divergence_and_keeps_four_bit_layers():
    assert compare(GENAI, INT4, prompt=PROMPT, require="kl<=0.02", fix="fixed.onnx").verdict == "different"
    assert "MatMulNBits" in {node.op_type for node in onnx.load("fixed.onnx").graph.node}
    assert compare(GENAI, "fixed.onnx", prompt=PROMPT, require="kl<=0.02").ok


def test_a_file_of_prompts_as_notepad_saves_it():
    Path("prompts.txt").write_bytes(f"\ufeff{PROMPT}\r\n\r\n7 8 9\r\n".encode())
    from_file, typed = (
        compare(GENAI, INT4, "prompts.txt", steps=3),
        compare(GENAI, INT4, prompt=[PROMPT, "7 8 9"], steps=3),
    )
    assert from_file.quality == typed.quality and typed.quality.samples == 2


def test_prompts_and_generated_texts_stay_out_of_the_json():
    result = compare(GENAI, INT4, prompt=[PROMPT, "7 8 9"], steps=3)
    Path("report.json").write_text(saved_text := result.to_json())
    texts = [text for each in result.quality.generated for text in (each.prompt, each.reference, each.candidate)]
    assert len(texts) == 6 and all(text in str(result) and text in result.to_html() for text in texts)
    assert not [text for text in texts if text in saved_text]
    assert {each["name"] for each in json.loads(saved_text)["quality"]["worst"]} == {"prompt 1", "prompt 2"}
    assert "From 'prompt 2', the first" in run("show", "report.json").text


def test_the_chat_template_is_applied_and_the_prompt_stays_text():
    shutil.copytree(GENAI, "chat")
    Path("chat/chat_template.jinja").write_text("3 4 {{ messages[0].content }} 6")
    result = compare("chat", INT4, prompt="5 17", chat=True, steps=1)
    assert result.quality.counts["kl"] == 5
    result.quality.generated[0].prompt = "<script>alert(1)</script>"
    assert "<script>alert" not in result.to_html()


def test_two_files_take_the_tokenizer_of_their_folder():
    assert compare(GENAI / "model.onnx", INT4 / "model.onnx", prompt=PROMPT, steps=2).coverage.steps == 2


def test_a_folder_whose_files_have_an_ending_and_a_pass_that_left_one_out():
    shutil.copytree(T5, "folder")
    for file in list(Path("folder").glob("*.onnx")):
        file.rename(file.with_stem(f"{file.stem}_optimized"))
    result = compare(T5, "folder", prompt=PROMPT, steps=1)
    assert result.ok and any("later steps" in note for note in result.notes)


def test_wav_files_beside_arrays_are_not_the_inputs():
    Path("data").mkdir()
    Path("data/a.wav").touch()
    np.savez("data/a.npz", x=normal(4, 8))
    assert compare(chain("y = Abs(x)"), chain("y = Abs(x)"), "data").ok


def test_decoding_stops_at_the_context_length():
    result = compare(GENAI, GENAI, prompt="5 " * 254)
    assert result.ok and result.coverage.steps == 3 and any("context length" in note for note in result.notes)


def test_a_single_file_against_a_transformers_folder_has_its_layers_ranked():
    outcome = run("compare", SOURCE, INT4 / "model.onnx", "--prompt", PROMPT, "--steps", 4, "--require", "kl<=1e-6")
    assert outcome.code == 1 and "Its error comes most from" in outcome.text and "proj/MatMul" in outcome.text


def test_a_live_model_with_a_named_tokenizer():
    import transformers

    module = transformers.AutoModelForCausalLM.from_pretrained(SOURCE)
    assert compare(module, GENAI / "model.onnx", prompt=PROMPT, tokenizer=SOURCE, steps=4).ok
    result = compare(module, with_setting(GENAI, [1], "local_window_size", 10), prompt=PROMPT, steps=6)
    assert "sliding window" in only_finding(result, "export-mistranslation").summary


def listener():
    """A folder whose decoder's scores follow the sound's features."""
    import transformers

    shutil.copytree(T5, "listener", ignore=shutil.ignore_patterns("*.onnx"))
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained("listener")
    hears = "(float[1,80,100] input_features) => (float[1,1,80] last_hidden_state)"
    hears += "{ m = ReduceMean<axes=[2]>(input_features) last_hidden_state = Transpose<perm=[0, 2, 1]>(m) }"
    writes = "(int64[1,n] input_ids, float[1,1,80] encoder_hidden_states) => (float[1,n,64] logits)"
    writes += "{ e = Gather(table, input_ids) h = Mul(e, encoder_hidden_states) logits = MatMul(h, w) }"
    saved(model(hears), "listener/encoder_model.onnx")
    saved(model(writes, table=normal(64, 80), w=normal(80, 64, seed=1)), "listener/decoder_model.onnx")
    return "listener"


def test_sound_at_any_rate_and_in_stereo_gives_the_same_transcript():
    def tones(rate):
        return sum(np.sin(np.arange(2 * rate) * 2 * np.pi * pitch / rate) for pitch in (300, 1100, 2900)) / 4

    soundfile.write("mono.wav", tones(16000), 16000, "FLOAT")
    soundfile.write("stereo.WAV", np.stack([tones(44100)] * 2, axis=1), 44100, "PCM_24")
    folder = listener()
    mono, stereo = (compare(folder, folder, name, steps=5) for name in ("mono.wav", "stereo.WAV"))
    assert mono.ok and mono.quality.generated[0].reference == stereo.quality.generated[0].candidate != ""
    assert any("first 1 s" in note for note in mono.notes)
    Path("noise.wav").write_text("not a sound")
    with pytest.raises(UsageError, match="cannot be read as audio"):
        compare(folder, folder, "noise.wav")
    with pytest.raises(UsageError, match="takes text"):
        compare(folder, folder, prompt=PROMPT)


def test_pictures_go_through_the_folders_image_processor():
    from PIL import Image

    Path("folder").mkdir()
    Path("folder/config.json").write_text("{}")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    Path("folder/preprocessor_config.json").write_text(json.dumps(settings))
    text = "(float[1,3,8,8] pixel_values) => (float[1,3,8,8] y) {{ y = {}(pixel_values) }}"
    saved(model(text.format("Abs")), "folder/model.onnx")
    Image.new("RGB", (30, 20), "red").save("red.png")
    result = compare("folder", model(text.format("Relu")), "red.png")
    np.testing.assert_allclose(result.failing_input["pixel_values"][0, :, 0, 0], [1, -1, -1])


def test_speech_of_another_length_gets_the_audio_figures_and_files_to_listen_to():
    def voice(length):
        text = "(float[1] pitch) => (float[1,1,1,n] output) { t = Mul(time, pitch) s = Sin(t) output = Mul(s, loud) }"
        return model(text, time=np.arange(length, dtype="f4").reshape(1, 1, 1, -1), loud=0.5)

    result = compare(
        voice(8000), voice(8400), {"pitch": np.float32([0.1])}, task="audio", wav="heard", sample_rate=8000
    )
    assert result.quality.metrics["length_ratio"] == 1.05 and result.quality.metrics["spectral_distance"] < 1
    sound, rate = soundfile.read("heard/candidate.wav")
    assert (len(sound), rate, len(soundfile.read("heard/reference.wav")[0])) == (8400, 8000, 8000)
    np.testing.assert_allclose(sound, np.sin(np.arange(8400) * 0.1) / 2, atol=1e-3)
    guessed = compare(voice(8000), voice(8000), {"pitch": np.float32([0.1])}, require="error_to_spread<1")
    assert guessed.quality.task == "audio"


@pytest.mark.parametrize(
    ("folder", "left_out", "options", "told"),
    [
        (GENAI, "tokenizer*", {}, "no tokenizer.json"),
        (GENAI, "*.data", {}, "model.onnx.data"),
        (GENAI, "model.onnx", {}, "model.onnx"),
        (T5, "encoder_model.onnx", {}, "lacks encoder_model.onnx"),
        (T5, "decoder_model.onnx", {}, "no model.onnx or decoder_model.onnx"),
        (SOURCE, "*.safetensors", {}, "has no weights"),
        (GENAI, "nothing", {"prompt": "5 " * 257}, "257 tokens, and the model's context length is 256"),
        (GENAI, "nothing", {"prompt": " "}, "0 tokens"),
        (GENAI, "nothing", {"chat": True}, "no chat template"),
        (GENAI, "nothing", {"inputs": "prompts.txt"}, "either --prompt or --inputs"),
    ],
)
def test_what_is_missing_is_named(folder, left_out, options, told):
    shutil.copytree(folder, "folder", ignore=shutil.ignore_patterns(left_out))
    with pytest.raises(UsageError, match=told):
        compare("folder", "folder", **{"prompt": PROMPT} | options)


def test_an_unknown_architecture_is_named():
    shutil.copytree(SOURCE, "folder")
    config = json.loads(Path("folder/config.json").read_text()) | {"architectures": ["AlpacaForCausalLM"]}
    Path("folder/config.json").write_text(json.dumps(config))
    outcome = run("compare", "folder", GENAI, "--prompt", PROMPT)
    assert outcome.code == 2 and "does not know the architecture AlpacaForCausalLM" in outcome.err
