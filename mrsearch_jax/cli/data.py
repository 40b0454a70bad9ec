"""`mrsearch data`: shows how a source is understood, and prepares the paper's data."""

import argparse
import json
import sys
from collections.abc import Iterable

from mrsearch_jax.data import Passage, Question, read_corpus, read_questions


def register(commands: argparse._SubParsersAction) -> None:
    data = commands.add_parser("data", help="inspect questions and corpora, or prepare the paper's data")
    actions = data.add_subparsers(title="commands", metavar="COMMAND", required=True)

    questions = actions.add_parser("questions", help="print questions as they are understood, as JSON lines")
    questions.add_argument("source", metavar="FILE", help="a file, a dataset folder or tfds:NAME:SPLIT")
    questions.set_defaults(run=lambda args: _print_lines(read_questions(args.source)))

    corpus = actions.add_parser("corpus", help="print passages as they are understood, as JSON lines")
    corpus.add_argument("source", metavar="FILE", help="a file, a dataset or document folder, or tfds:NAME:SPLIT")
    corpus.set_defaults(run=lambda args: _print_lines(read_corpus(args.source)))


def _print_lines(items: Iterable[Question | Passage]) -> None:
    for item in items:
        line = json.dumps(vars(item), ensure_ascii=False)
        # Readable where that is safe: some tools break lines at U+2028, and some terminals are not UTF-8.
        readable = line.isprintable() and (sys.stdout.encoding or "").lower() == "utf-8"
        print(line if readable else json.dumps(vars(item)))
