import codecs
import json
import subprocess
import sys
from pathlib import Path

import pytest

from configurator.errors import InputError
from configurator.files.reading import MAX_FILE_BYTES, read_json, read_yaml

TINY = "model=gpt3_tiny"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)
)


def assert_refused(result, *words):
    assert (result.code, result.out) == (2, "")
    assert all(word in result.err for word in words), result.err
    assert result.err.count("\n") == 1 and len(result.err) < 400
    assert not Path("generated").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", ["Name a model"]),
        ("model=gtp3", ["model=gtp3", "gpt3"]),
        ("model=org/name", ["org/name", "config.json"]),
        ("model=missing.yaml", ["missing.yaml", "no such file"]),
        ("recipe=missing.yaml", ["missing.yaml", "cannot be read"]),
        (f"recipe={'x' * 5000}", ["cannot be read"]),
        ("model=gpt3 size=2000", ["size=2000", "1105"]),
        ("model=llama3_8b size=70", ["size=70", "contradicts"]),
        ("model=gpt3 size=7 model.layers=2 model.hidden=512", ["size=7", "contradicts"]),
        (f"{TINY} gpu=h10", ["gpu=h10", "h100"]),
        (f"{TINY} gups=8", ["gups", "gpus"]),
        (f"{TINY} layers=8", ["model.layers"]),
        (f"{TINY} nodes=2", ["gpus_per_node"]),
        (f"{TINY} dp=2", ["dp cannot be set"]),
        (f"{TINY} hydra.run.dir=x", ["hydra.run.dir"]),
        (f"{TINY} gpus=", ["gpus=", "no value"]),
        (f"{TINY} gpus=8 cluster.gpus=4", ["gpus=8", "gpus=4", "contradict"]),
        (f"{TINY} recompute=none recompute_layers=2", ["contradicts"]),
        (f"{TINY} precision=fp16 grad_precision=bf16", ["grad_precision=bf16", "fp16"]),
        (f"{TINY} gpu=v100 precision=bf16", ["precision=bf16", "fp16"]),
        (f"{TINY} gpus=8,16", ["-m gpus=8,16"]),
        (f"{TINY} gpu=h100,b200", ["-m gpu=h100,b200", "gpu=[h100,b200]"]),
        (f"{TINY} gpus=99999999999", ["gpus=99999999999", "1,048,576"]),
        (f"{TINY} model.layers=100000", ["layers=100000", "1,024"]),
        (f"{TINY} tp=[]", ["tp=[]"]),
        (f"{TINY} tp={'[' * 500}", ["cannot be read"]),
        (f"{TINY} lr=${{oc.env:HOME}}", ["never resolved"]),
        (f"{TINY} data=[0.7,a,0.3]", ["weight before each path"]),
        (f"{TINY} env.HF_TOKEN=x", ["HF_TOKEN", "secret"]),
        (f"{TINY} model.rope_scaling.factor=2", ["model.rope_scaling.kind is missing"]),
        (f"{TINY} format=xml", ["format=xml", "json"]),
        (f"{TINY} --gpus 8", ["--gpus", "key=value"]),
        (f"{TINY} --config-dir missing", ["missing", "not a folder"]),
        (f"-m {TINY} gpus=range(1,1000000000)", ["limit"]),
        (f"-m {TINY} gpus=shuffle(range(1,1000000000))", ["cannot be read"]),
        (f"-m {TINY} gpus=range(1,4,0)", ["not a list of values"]),
        ("chek a.yaml", ["check"]),
        ("check", ["Name the files"]),
        ("check launch.sh", ["launch script"]),
        ("export a.yaml", ["recipe=a.yaml"]),
        ("export recipe=a.yaml gpus=8", ["gpus=8", "export"]),
    ],
    ids=lambda value: value[:60] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(configure, line, words):
    assert_refused(configure(line), *words)


def test_a_model_beside_a_recipe_is_refused(configure):
    stored = Path(__file__).parents[1] / "data/recipe-format-1.yaml"
    assert_refused(configure(TINY, f"recipe={stored}"), "contradict")


@pytest.mark.slow
@pytest.mark.parametrize("value", ["0", "-8", "nan", "1.5", "true"])
@pytest.mark.parametrize("key", ["gpus", "gbs", "seq", "tp", "top", "model.layers"])
def test_counts_are_whole_and_positive(configure, key, value):
    assert_refused(configure(f"{TINY} {key}={value}"), f"{key}={value}")


@pytest.mark.slow
@pytest.mark.parametrize("value", ["0", "-8", "nan", "inf"])
@pytest.mark.parametrize("key", ["size", "tokens", "days", "tflops", "lr", "gpu.memory_gib"])
def test_amounts_are_finite_and_positive(configure, key, value):
    assert_refused(configure(f"model=gpt3 {key}={value}"), f"{key}={value}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"- a\n", "no keys"),
        (b"a: [1\n", "Is the file complete?"),
        (b"a: 1\na: 2\n", "appears twice"),
        (b"a:\n\tb: 1\n", "not tabs"),
        ("a:\xa01\nb: 2\n".encode(), "line 1: it has a no-break space"),
        (b"```yaml\na: 1\n```\n", "line 1 (```yaml)"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not a text file"),
        (b"a: !!python/object/apply:os.mkdir [generated]\n", "tag"),
        (b"a: !!bool maybe\n", "tag"),
        (b"a: ${oc.env:HOME}\n", "never resolved"),
        (b"a: &a [*a]\n", "contains itself"),
        (b"a: " + b"[" * 100_000, "nested deeper"),
        (b"a: " + b"[" * 40 + b"]" * 40, "nested deeper"),
        (ALIAS_BOMB.encode(), "aliases expanded"),
        (b"#" * (MAX_FILE_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_yaml_is_refused_wherever_it_is_read(configure, content, cause):
    Path("bad.yaml").write_bytes(content)
    for start in ("check ", "recipe=", "model=", f"{TINY} gpu=", f"{TINY} cluster="):
        assert_refused(configure(f"{start}bad.yaml"), "bad.yaml", cause)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": 1, "b', "Is the file complete"),
        ('// note\n{"a": 1}\n', "// note"),
        ('{"a": 1, "a": 2}', "appears twice"),
        ("[" * 100_000, "nested too deeply|complete"),
        ("[]", "no keys"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_is_refused(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_json(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "cp1252"),
    ],
)
def test_files_from_windows_read_like_clean_ones(tmp_path, mark, encoding):
    values, file = {"name": "modèle", "layers": 4}, tmp_path / "file"
    text = json.dumps(values, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    file.write_bytes(mark + text.encode(encoding))
    assert read_yaml(file) == read_json(file) == values


def test_numbers_mean_what_people_mean(tmp_path):
    (tmp_path / "file").write_text("a: 1e-4\nb: 010\nc: 1:30\nd: 2024-01-02\ne: 1_000\nf: 0\n")
    expected = {"a": 1e-4, "b": "010", "c": "1:30", "d": "2024-01-02", "e": 1000, "f": 0}
    assert read_yaml(tmp_path / "file") == expected


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_the_output_is_no_traceback(tmp_path):
    words = [sys.executable, "-m", "configurator", "model=gpt3_tiny", f"out={tmp_path}"]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        "The output: No space left on device. Make room.\n",
    )
