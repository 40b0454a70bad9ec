import json

import huggingface_hub
import pytest

from mrsearch_jax.cli import main
from mrsearch_jax.data import Passage, Question, read_corpus, read_questions
from mrsearch_jax.data.tfds_records import import_tfds
from mrsearch_jax.errors import UserError


def lines(count, word="q"):
    rows = (
        {"id": f"r{k}", "question": f"{word}{k}", "golden_answers": ["é", str(k)][: 1 + k % 2]} for k in range(count)
    )
    return "\n".join(map(json.dumps, rows))


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    return tmp_path / "tfds"


@pytest.fixture
def prepare(tmp_path):
    return lambda *arguments: main(["data", "prepare", "--from", str(tmp_path), *arguments])


def test_the_training_mix_and_eight_test_sets(real_data, capsys):
    assert main(["data", "prepare", "--from", str(real_data)]) == 0
    counts = {row["source"]: row["count"] for row in map(json.loads, capsys.readouterr().out.splitlines())}
    assert counts.pop("tfds:mrsearch_nq_hotpotqa:train") == 2155 + 599
    assert len(counts) == 8
    assert read_questions("tfds:mrsearch_2wikimultihopqa:test") == read_questions(real_data / "test/2wiki.jsonl")


def test_tfds_itself_reads_every_prepared_row(write, prepare, data_dir):
    write("nq/test.jsonl", lines(350))
    assert prepare("nq") == 0
    examples = import_tfds().builder_from_directory(data_dir / "mrsearch_nq/1.0.0").as_data_source(split="test")
    assert [example["question"] for example in examples] == [f"q{k}".encode() for k in range(350)]


def test_downloads_ask_for_the_papers_files(write, monkeypatch):
    asked = []

    def download(repository, filename, **_):
        asked.append(filename)
        return str(write(filename, lines(21, filename[0])))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert main(["data", "prepare", "nq_hotpotqa", "musique", "asearcher"]) == 0
    assert asked[:3] == ["nq/train.jsonl", "hotpotqa/train.jsonl", "musique/dev.jsonl"]
    assert read_questions("tfds:mrsearch_nq_hotpotqa:train[20:22]") == [
        Question("nq/r20", "n20", ("é",)),
        Question("hotpotqa/r0", "h0", ("é",)),
    ]
    train, test = (set(read_questions(f"tfds:mrsearch_asearcher:{split}")) for split in ("train", "test"))
    assert (len(train), len(test), len(train | test)) == (18, 3, 21)


def test_a_failed_download_is_one_message(monkeypatch, capsys):
    def download(*_, **__):
        raise RuntimeError("no route\ndetails")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert main(["data", "prepare", "nq"]) == 3
    assert "the hub cannot be reached for nq/test.jsonl" in capsys.readouterr().err


def test_a_bucket_is_written_and_read(write, prepare, bucket, monkeypatch):
    source = write("nq/test.jsonl", lines(5))
    assert prepare("nq", "--out", "gs://bucket/tfds") == 0
    monkeypatch.setenv("TFDS_DATA_DIR", "gs://bucket/tfds")
    assert read_questions("tfds:mrsearch_nq:1.0.0:test") == read_questions(source)


def test_preparing_again_never_overwrites(write, prepare, data_dir, capsys):
    questions = read_questions(write("nq/test.jsonl", lines(3)))
    assert prepare("nq", "popqa") == 1
    assert "popqa/test.jsonl" in capsys.readouterr().err
    assert not data_dir.exists()

    assert prepare("nq") == prepare("nq") == 0
    write("nq/test.jsonl", lines(3, "other"))
    assert prepare("nq") == 1
    assert "holds other questions" in capsys.readouterr().err
    assert read_questions("tfds:mrsearch_nq:test") == questions


def test_an_interrupted_copy_is_not_served_and_is_redone(write, prepare, data_dir):
    write("nq/test.jsonl", lines(3))
    prepare("nq")
    (data_dir / "mrsearch_nq/1.0.0/features.json").unlink()
    next(data_dir.rglob("*.parquet*")).write_bytes(b"PAR1")
    with pytest.raises(UserError, match="not prepared"):
        read_questions("tfds:mrsearch_nq:test")
    assert prepare("nq") == 0
    assert len(read_questions("tfds:mrsearch_nq:test")) == 3


def test_bad_sources(write, prepare, data_dir):
    write("nq/test.jsonl", lines(3))
    prepare("nq")
    next(data_dir.rglob("*.parquet*")).write_bytes(b"PAR1")
    for source, message in [
        ("tfds:mrsearch_nq", "write tfds:NAME:SPLIT"),
        ("tfds:trivia_qa:test", "not prepared"),
        ("tfds:mrsearch_nq:2.0.0:test", "it holds 1.0.0"),
        ("tfds:mrsearch_nq:dev", "no such split; there are: test"),
        ("tfds:mrsearch_nq:test", "row 1: cannot read"),
    ]:
        with pytest.raises(UserError, match=message):
            read_questions(source)


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_datasets_that_others_prepared(data_dir, file_format):
    from tensorboardX.record_writer import RecordWriter  # event files are TFRecords

    tfds = import_tfds()
    features = tfds.features.FeaturesDict({"title": tfds.features.Text(), "text": tfds.features.Text()})
    examples = [features.serialize_example({"title": "é", "text": f"t{k}"}) for k in range(4)]
    folder = data_dir / "wiki/small/1.2.0"
    folder.mkdir(parents=True)
    shard = str(folder / f"wiki-train.{file_format}-00000-of-00001")
    if file_format == "tfrecord":
        writer = RecordWriter(shard)
    else:
        writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(shard, "group_size:1")
    for example in examples:
        writer.write(example)
    writer.close()
    features.save_config(folder)
    split = {"name": "train", "shardLengths": ["4"]}
    info = {"name": "wiki", "configName": "small", "version": "1.2.0", "fileFormat": file_format, "splits": [split]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert list(read_corpus("tfds:wiki/small:train[1:3]")) == [Passage("0", "é", "t1"), Passage("1", "é", "t2")]
