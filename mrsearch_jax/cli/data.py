"""`mrsearch data`: shows how a source is understood, and prepares the paper's data."""

import argparse
import io
import json
import logging
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable

from mrsearch_jax.data import Passage, Question, read_corpus, read_questions
from mrsearch_jax.data.prepare import DATASETS, prepare
from mrsearch_jax.data.types import metadata_as_json

_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows them raw, but some tools split lines there
# What the output cannot show. The readers keep both, since stored runs and indexes know their data by its digest.
_OPTIONAL = ("data_source", "metadata")
_UNSEEN: dict[str, Callable[[str], bool]] = {
    "no-break spaces. They are kept, and scoring and search take them for spaces": lambda line: "\xa0" in line,
    "accents apart from their letters (not NFC). They are kept, and such an answer does not match the usual form": (
        lambda line: not unicodedata.is_normalized("NFC", line)
    ),
}


def register(commands: argparse._SubParsersAction) -> None:
    data = commands.add_parser("data", help="inspect questions and corpora, or prepare the paper's data")
    actions = data.add_subparsers(title="commands", metavar="COMMAND", required=True)

    questions = actions.add_parser("questions", help="print questions as they are understood, as JSON lines")
    questions.add_argument("source", metavar="FILE", help="a file, a dataset folder or tfds:NAME:SPLIT")
    questions.epilog = "Name the fields of an unknown layout as in FILE#question=FIELD#answer=FIELD."
    questions.set_defaults(run=lambda args: _print_lines(read_questions(args.source)))

    corpus = actions.add_parser("corpus", help="print passages as they are understood, as JSON lines")
    corpus.add_argument("source", metavar="FILE", help="a file, a dataset or document folder, or tfds:NAME:SPLIT")
    corpus.epilog = "Name the fields of an unknown layout as in FILE#id=FIELD#title=FIELD#text=FIELD."
    corpus.set_defaults(run=lambda args: _print_lines(read_corpus(args.source)))

    paper = actions.add_parser("prepare", help="store the paper's training and test questions as TFDS datasets")
    paper.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(DATASETS)} (default: all)")
    paper.add_argument("--from", dest="origin", metavar="FOLDER", help="read local copies instead of downloading")
    paper.add_argument("--out", metavar="DIR", help="folder or gs:// path (default: TFDS_DATA_DIR, as for reading)")
    paper.set_defaults(run=_prepare)


def _prepare(args: argparse.Namespace) -> None:
    for source, count in prepare(args.names, args.origin, args.out):
        print(json.dumps({"source": source, "count": count}), flush=True)


def _print_lines(items: Iterable[Question | Passage]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8 in any locale
    unseen = dict(_UNSEEN)
    for item in items:
        fields = vars(item) | {"metadata": metadata_as_json(getattr(item, "metadata", {}))}
        line = json.dumps({k: v for k, v in fields.items() if v or k not in _OPTIONAL}, ensure_ascii=False)
        for what in [what for what, is_in in unseen.items() if not line.isascii() and is_in(line)]:
            logging.getLogger(__name__).warning("id %r is the first with %s", item.id, what)
            del unseen[what]
        print(_LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", line))
