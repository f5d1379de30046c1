"""Each side's own tokenizer, chat template, feature extractor or image processor reads the user's inputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers
from helpers import model, normal, only_finding, saved
from PIL import Image

from onnxparity import UsageError, compare

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "please", "refund", "my", "order"]
PROMPTS = ["my order", "please refund", "Please Refund my order"]
EMBEDDER = model(
    """(int64[1,n] input_ids, int64[1,n] token_type_ids) => (float[1,n,8] y) {
        s = Add(input_ids, token_type_ids) y = Gather(table, s) }""",
    table=normal(len(WORDS), 8),
)


def folder(name, proto=EMBEDDER):
    Path(name).mkdir()
    Path(name, "config.json").write_text("{}")
    saved(proto, f"{name}/model.onnx")
    return name


def with_tokenizer(name, words=WORDS):
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder(name))
    return name


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def compared(reference, candidate, inputs=None, **options):
    return compare(reference, candidate, inputs, search="none", **options)


@pytest.mark.parametrize(
    ("file", "change"),
    [("tokenizer.json", {"normalizer": None}), ("tokenizer_config.json", {"do_lower_case": False})],
)
def test_a_tokenizer_that_differs_on_the_last_prompt_only(file, change):
    source, export = with_tokenizer("source"), with_tokenizer("export")
    assert compared(source, export, prompt=PROMPTS).ok
    edit_json(f"export/{file}", **change)
    result = compared(source, export, prompt=PROMPTS)
    assert "prompt 3" in only_finding(result, "preprocessing").summary and "tokenizer" in result.summary
    only_finding(compared(export, "source/model.onnx", prompt=PROMPTS), "preprocessing")
    assert compared(source, export, prompt=PROMPTS[:2]).ok
    assert compared(source, export, prompt=PROMPTS, tokenizer=source).ok


def test_a_vocabulary_file_is_as_good_as_a_tokenizer_file():
    source, export = with_tokenizer("source"), with_tokenizer("export")
    Path("source/tokenizer.json").unlink()
    Path("source/vocab.txt").write_text("\n".join(WORDS))
    assert compared(source, export, prompt=PROMPTS).ok and compared(export, source, prompt=PROMPTS).ok
    Path("source/vocab.txt").write_text("\n".join([*WORDS[:-2], "order", "my"]))
    only_finding(compared(source, export, prompt=PROMPTS), "preprocessing")


def test_a_side_without_a_tokenizer_is_not_at_fault_but_one_that_cannot_be_read_does_not_pass():
    source, bare = with_tokenizer("source"), folder("bare")
    assert compared(source, bare, prompt=PROMPTS).ok and compared(bare, source, prompt=PROMPTS).ok
    Path("bare/tokenizer.json").write_text("{")
    with pytest.raises(UsageError, match="cannot load bare"):
        compared(source, bare, prompt=PROMPTS)


def test_each_side_has_its_own_chat_template():
    source, export = with_tokenizer("source"), with_tokenizer("export")
    Path("source/chat_template.jinja").write_text("[CLS] {{ messages[0].content }} [SEP]")
    assert compared(source, export, prompt=PROMPTS, chat=True).ok
    Path("export/chat_template.jinja").write_text("[CLS] {{ messages[-1]['content'] }} [SEP]")
    assert compared(source, export, prompt=PROMPTS, chat=True).ok
    Path("export/chat_template.jinja").write_text("[CLS] {{ messages[0].content }}")
    only_finding(compared(source, export, prompt=PROMPTS, chat=True), "preprocessing")
    assert compared(source, export, prompt=PROMPTS).ok


def test_a_side_without_a_chat_template_still_has_its_own_vocabulary():
    source, export = with_tokenizer("source"), with_tokenizer("export", [*WORDS[:-2], "order", "my"])
    Path("source/chat_template.jinja").write_text("[CLS] {{ messages[0].content }} [SEP]")
    only_finding(compared(source, export, prompt=PROMPTS, chat=True), "preprocessing")


def test_each_side_has_its_own_feature_extractor():
    listener = model("(float[1,n] input_values) => (float[1,n] y) { y = Tanh(input_values) }")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder("source", listener))
    shutil.copytree("source", "export")
    soundfile.write("sound.wav", normal(4000) / 8, 16000, "FLOAT")
    edit_json("export/preprocessor_config.json", return_attention_mask=True)
    assert compared("source", "export", "sound.wav").ok
    for change in ({"do_normalize": False}, {"do_normalize": True, "sampling_rate": 8000}):
        edit_json("export/preprocessor_config.json", **change)
        assert "feature extractor" in only_finding(compared("source", "export", "sound.wav"), "preprocessing").summary


def test_a_feature_extractor_that_adds_random_noise_is_no_fault():
    listener = model("(float[1,80,100] input_features) => (float[1,80,100] y) { y = Tanh(input_features) }")
    transformers.WhisperFeatureExtractor(chunk_length=1, dither=1e-3).save_pretrained(folder("source", listener))
    shutil.copytree("source", "export")
    soundfile.write("sound.wav", normal(4000) / 8, 16000, "FLOAT")
    assert compared("source", "export", "sound.wav").ok


@pytest.fixture
def viewers():
    """Two folders with one image processor, and pictures for them."""
    viewer = model("(float[1,3,h,w] pixel_values) => (float[1,3,h,w] y) { y = Tanh(pixel_values) }")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder("source", viewer))
    shutil.copytree("source", "export")
    Path("pictures").mkdir()
    Image.new("RGB", (50, 40), "red").save("pictures/1.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)).save("pictures/2.png")


@pytest.mark.parametrize(
    "change", [{"image_mean": [0.485, 0.5, 0.5]}, {"resample": 3}, {"size": {"height": 36, "width": 36}}], ids=str
)
def test_each_side_has_its_own_image_processor(viewers, change):
    assert compared("source", "export", "pictures").ok
    edit_json("export/preprocessor_config.json", **change)
    assert "image processor" in only_finding(compared("source", "export", "pictures"), "preprocessing").summary
    assert compared("source", "export", "pictures", preprocess="unit").ok


def test_a_fast_and_a_slow_image_processor_agree_within_rounding(viewers, monkeypatch):
    load = transformers.AutoImageProcessor.from_pretrained
    backends = {"source": "pil", "export": "torchvision"}
    monkeypatch.setattr(
        transformers.AutoImageProcessor,
        "from_pretrained",
        lambda path, **options: load(path, backend=backends[Path(path).name], **options),
    )
    picture = Image.open("pictures/2.png")
    slow, fast = (load(name, backend=each)(picture, return_tensors="np") for name, each in backends.items())
    assert np.abs(slow["pixel_values"] - fast["pixel_values"]).max() > 1 / 255
    assert compared("source", "export", "pictures").ok
