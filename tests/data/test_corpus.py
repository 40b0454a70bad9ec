import gzip
import io
import json
import subprocess
import sys
import tarfile
import tracemalloc

import pytest

from mrsearch_jax.data import Passage, read_corpus
from mrsearch_jax.errors import UserError

EXPECTED = [Passage("7", 'The "Bean"', "First.\nSecond."), Passage("3", "Empty", ""), Passage("9", "Oslo", "Ø")]
WIKI = "".join(
    json.dumps({"id": p.id, "contents": '"{}"\n{}'.format(p.title.replace('"', '""'), p.text)}) + "\n" for p in EXPECTED
)


def tarred(*contents):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in [("data/._dump", "macOS metadata"), *enumerate(contents)]:
            member = tarfile.TarInfo(str(name))
            member.size = len(content.encode())
            archive.addfile(member, io.BytesIO(content.encode()))
    return buffer.getvalue()


def test_wiki18_is_a_tar_whatever_its_name_says(write):
    assert list(read_corpus(write("wiki-18.jsonl.gz", tarred(WIKI)))) == EXPECTED
    assert list(read_corpus(write("wiki-18.jsonl", gzip.decompress(tarred(WIKI))))) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tarred(WIKI, WIKI), "several files"),
        (tarred(WIKI)[:-40], "cut short"),
        (tarred(WIKI)[:-8] + bytes(8), "damaged"),
        (WIKI + '{"id": 1, "url": "x"}', "line 4: no text among the fields"),
        ("id,text\n1,\n2,\n", "no passages with text"),
    ],
    ids=["two members", "truncated", "checksum", "no text", "empty column"],
)
def test_faults(write, content, message):
    with pytest.raises(UserError, match=message):
        list(read_corpus(write("corpus", content)))


@pytest.mark.parametrize("name", ["psgs.tsv", "sheet.txt"])
def test_dpr_table_under_a_title(write, name):
    table = 'Contents\nid\ttext\ttitle\n7\t"First.\nSecond."\t"The ""Bean"""\n3\t\tEmpty\n9\tØ\tOslo\n'
    assert list(read_corpus(write(name, table))) == EXPECTED


def test_beir_folder(write, tmp_path):
    write("corpus.jsonl", "\n".join(json.dumps({"_id": p.id, "title": p.title, "text": p.text}) for p in EXPECTED))
    write("queries.jsonl", '{"_id": "q", "text": "not a passage"}')
    assert list(read_corpus(tmp_path)) == EXPECTED


def test_numbered_parts_keep_their_order_and_number_their_passages(write, tmp_path):
    for part in (10, 2, 1):
        write(f"docs{part}.jsonl", json.dumps({"contents": f"part {part}"}))
    write("README.md", "About this corpus")
    assert list(read_corpus(tmp_path)) == [Passage(str(k), "", f"part {part}") for k, part in enumerate((1, 2, 10))]


@pytest.mark.parametrize(
    ("name", "title"), [("wiki18_corpus.jsonl", "Evan Morris"), ("psgs_w100_RECONSTRUCTED.tsv", "Citibank")]
)
def test_published_formats(real_data, name, title):
    passages = list(read_corpus(real_data / "formats" / name))
    assert (len(passages), passages[0].title) == (50, title)
    assert all(len(passage.text.split()) > 80 and not passage.title.startswith('"') for passage in passages)


def test_documents_are_cut_at_sentence_ends(write, tmp_path, caplog):
    sentence = "word " * 29 + "end."
    write("b/guide.md", "---\ndate: today\n---\n# The Guide\n\n" + f"{sentence}\n" * 4)
    write("a.txt", "字" * 150)
    write(".git/notes.txt", "hidden")
    write("photo.png", b"\x89PNG\0")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert list(read_corpus(tmp_path)) == [
        Passage("a.txt#0", "a", "字" * 100),
        Passage("a.txt#1", "a", "字" * 50),
        Passage("b/guide.md#0", "The Guide", " ".join([sentence] * 3)),
        Passage("b/guide.md#1", "The Guide", sentence),
    ]
    assert "photo.png" in caplog.text


@pytest.mark.parametrize("name", ["book.txt", "book.md"])
def test_prose_is_not_mistaken_for_a_table(write, name):
    path = write(name, "A book\nContents\nOne, two\n")
    assert list(read_corpus(path)) == [Passage(f"{name}#0", "book", "A book Contents One, two")]


def test_documents_in_a_bucket(bucket):
    bucket.pipe("gs://bucket/docs/a/b.md", b"Some text")
    assert list(read_corpus("gs://bucket/docs")) == [Passage("a/b.md#0", "b", "Some text")]


def test_memory_does_not_grow_with_the_corpus(write):
    peaks = []
    for count in (1000, 8000):
        path = write("corpus", tarred((json.dumps({"contents": "Title\n" + "word " * 120}) + "\n") * count))
        tracemalloc.start()
        assert sum(1 for _ in read_corpus(path)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_the_command_reads_a_pipe_and_imports_nothing_heavy():
    script = (
        "import sys; from mrsearch_jax.cli import main; main(['data', 'corpus', '/dev/stdin']);"
        "assert not {'jax', 'pyarrow', 'tensorflow_datasets', 'huggingface_hub'} & set(sys.modules)"
    )
    content = tarred(WIKI + '{"id": "x", "text": "a\u2028b"}')
    output = subprocess.run([sys.executable, "-c", script], input=content, stdout=subprocess.PIPE, check=True).stdout
    passages = [Passage(**json.loads(line)) for line in output.decode().splitlines()]
    assert passages == [*EXPECTED, Passage("x", "", "a\u2028b")]
