"""`mrsearch index`, `mrsearch search` and `mrsearch serve`."""

import argparse
import json
import sys
import time
from contextlib import closing
from dataclasses import asdict, fields, replace
from pathlib import PurePath
from typing import Any

from mrsearch_jax.cli.runs import TRUST
from mrsearch_jax.errors import UserError
from mrsearch_jax.runtime.environment import prepare_jax
from mrsearch_jax.runtime.stopping import stopping_on_signals
from mrsearch_jax.search import Retriever, SearchOptions, build_index, open_retriever
from mrsearch_jax.search.spec import FORMS

TOP_K = 3
PATIENCE_AT_A_TERMINAL = 10.0  # a person who asks a stopped server would rather hear so than wait for it
_WAVES = 4  # a served batch fills every slot at most so many times, since all its answers leave together


def register(commands: argparse._SubParsersAction) -> None:
    index = commands.add_parser("index", help="build a search index, or finish a half-built one")
    index.add_argument("corpus", metavar="CORPUS", help="a file or folder of passages")
    index.add_argument("--search", metavar="SPEC", required=True, help="a folder, a FAISS file or es+http(s)://...")
    index.add_argument("--overwrite", action="store_true", help="replace the index that is there")
    index.add_argument("--vectors", default="", metavar="FILE", help="take the vectors from this flat FAISS file")
    _add_options(index, omit=("batch_size", "cache_size", "remote_kind", "nprobe", "fuse"))
    index.set_defaults(run=_index)

    search = commands.add_parser("search", help="search an index, or measure whether it keeps up with training")
    search.add_argument("query", metavar="QUERY", nargs="?")
    search.add_argument("--questions", metavar="FILE", help="search for each question of this source instead")
    search.add_argument("--search", metavar="SPEC", help=FORMS)
    search.add_argument(
        "--against", metavar="SPEC", help="print no passages, but the share of its top k that are found"
    )
    search.add_argument("--id", action="append", help="fetch the passage with this id from a cluster; may be repeated")
    search.add_argument("--top-k", type=int, help=f"passages per query (default: {TOP_K}, or the config's)")
    search.add_argument("--config", help="print no passages, but the seconds that a step of this config would search")
    _add_options(search, omit=("shards",), patience=PATIENCE_AT_A_TERMINAL)
    search.set_defaults(run=_search, overrides=[])

    serve = commands.add_parser(
        "serve", help="serve an index by Search-R1's /retrieve protocol, or an agent by OpenAI's chat completions"
    )
    serve.add_argument("--search", metavar="SPEC", help=FORMS)
    serve.add_argument("--model", help="serve the agent of this workdir or model; --search is then where it searches")
    serve.add_argument("--config", help="with --model; by default, the workdir's own. --config.NAME=VALUE sets a field")
    serve.add_argument("--trust", action="store_true", help=TRUST)
    serve.add_argument("--host", default="127.0.0.1", help="there is no authentication (default: %(default)s)")
    serve.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    serve.add_argument("--top-k", type=int, help=f"if a request does not say (default: {TOP_K}, or the config's)")
    _add_options(serve, omit=("shards",))
    serve.set_defaults(run=lambda args: _serve_agent(args) if args.model else _serve(args, serve), overrides=[])


def _add_options(parser: argparse.ArgumentParser, omit: tuple[str, ...], **defaults: Any) -> None:
    group = parser.add_argument_group("search options")
    for name, spec in SearchOptions.specs():
        if name not in (*omit, "on_devices", "device_dtype"):  # the last two concern a run's devices
            default = defaults.get(name, spec.default)
            meaning = spec.meaning + (f" (default: {default})" if default != "" else "")
            kind: dict[str, Any] = {"action": "store_true"} if isinstance(default, bool) else {"type": type(default)}
            group.add_argument(f"--{name.replace('_', '-')}", default=None, help=meaning, **kind)


def _options(args: argparse.Namespace, **defaults: Any) -> SearchOptions:
    return SearchOptions(**defaults | _given_options(args))


def _given_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {field.name: getattr(args, field.name, None) for field in fields(SearchOptions)}
    return {name: value for name, value in given.items() if value is not None}


def _index(args: argparse.Namespace) -> None:
    count = build_index(args.corpus, args.search, _options(args), overwrite=args.overwrite, vectors=args.vectors)
    print(json.dumps({"search": args.search, "passages": count}))


def _queries(args: argparse.Namespace) -> list[str]:
    from mrsearch_jax.data import read_questions

    if (args.query is None) == (args.questions is None):
        raise UserError("give either one QUERY or --questions=FILE")
    return [args.query] if args.questions is None else [row.question for row in read_questions(args.questions)]


def _search(args: argparse.Namespace) -> None:
    if args.config is not None:
        return _keep_up(args)
    if args.overrides:
        raise UserError(f"unrecognized arguments: {' '.join(args.overrides)}")
    if args.search is None:
        raise UserError("give --search=SPEC")
    options = _options(args, patience=PATIENCE_AT_A_TERMINAL)
    if args.id:
        with closing(open_retriever(args.search, options)) as retriever:
            return print(*(json.dumps(asdict(hit)) for hit in retriever.fetch(args.id)), sep="\n")
    queries = _queries(args)
    top_k, step = TOP_K if args.top_k is None else args.top_k, 4 * options.batch_size * options.concurrency
    if args.against:
        return print(json.dumps(_recall(args.search, args.against, options, queries, top_k)))
    with closing(open_retriever(args.search, options)) as retriever:
        for start in range(0, len(queries), step):
            batch = queries[start : start + step]
            for query, hits in zip(batch, retriever.search(batch, top_k), strict=True):
                print(json.dumps({"query": query, "passages": [asdict(hit) for hit in hits]}))


def _recall(spec: str, against: str, options: SearchOptions, queries: list[str], top_k: int) -> dict[str, Any]:
    """Passages are matched by their words, since two servers need not agree on ids."""
    kinds, tops = [], []
    for name, own in ((spec, options), (against, replace(options, fuse=False, nprobe=0, encoder=""))):
        with closing(open_retriever(name, own)) as retriever:
            kinds.append(retriever.kind)
            tops.append([{tuple(hit.text.split()) for hit in hits} for hits in retriever.search(queries, top_k)])
    if not (pairs := [(found, wanted) for found, wanted in zip(*tops, strict=True) if wanted]):
        raise UserError(f"{against} finds nothing for any of the queries")
    recall = sum(len(found & wanted) / len(wanted) for found, wanted in pairs) / len(pairs)
    same = sum(found == wanted for found, wanted in pairs) / len(pairs)
    return {
        "kind": kinds[0],
        "against": kinds[1],
        "queries": len(pairs),
        "top_k": top_k,
        "recall": recall,
        "same": same,
    }


def _keep_up(args: argparse.Namespace) -> None:
    from mrsearch_jax.config import load_config

    if args.questions is None:
        raise UserError("--config needs --questions=FILE, whose questions stand in for the agent's queries")
    config = load_config(args.config, args.overrides)
    if not (spec := args.search or config.search):
        raise UserError(f"give --search=SPEC: the config {args.config} names no retriever")
    # At worst, every turn of every episode searches, and no query is repeated.
    per_step = config.questions_per_step * config.group_size * config.episodes * config.agent.max_turns
    options = replace(_options(args, **dict(config.search_options.items())), cache_size=0)
    queries = list(dict.fromkeys(_queries(args)))
    with closing(open_retriever(spec, options)) as retriever:
        rate = _queries_per_second(retriever, queries, config.agent.top_k if args.top_k is None else args.top_k)
        report = {"kind": retriever.kind, "queries": len(queries), "queries_per_second": round(rate, 1)}
    print(json.dumps(report | {"queries_per_step": per_step, "search_seconds_per_step": round(per_step / rate, 3)}))


def _queries_per_second(retriever: Retriever, queries: list[str], top_k: int) -> float:
    retriever.search(["warm up"], top_k)
    started = time.perf_counter()
    retriever.search(queries, top_k)
    return len(queries) / (time.perf_counter() - started)


def _serve(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    from mrsearch_jax.search.server import RetrieveServer

    if args.search is None:
        parser.error("give --search=SPEC to serve an index, or --model=WORKDIR to serve an agent")
    if unknown := args.overrides + ["--config"] * bool(args.config):
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options, top_k = _options(args), TOP_K if args.top_k is None else args.top_k
    with closing(open_retriever(args.search, options)) as retriever:
        retriever.search([], top_k)  # refuses a bad default now, not at the first request
        turn = options.batch_size * options.concurrency
        with RetrieveServer(retriever, args.host, args.port, top_k, turn) as server:
            print(f"Serving {args.search} ({retriever.kind}) at {server.url}", file=sys.stderr, flush=True)
            server.serve_forever()


def _serve_agent(args: argparse.Namespace) -> None:
    prepare_jax()
    from mrsearch_jax.endpoints.server import AgentServer
    from mrsearch_jax.evaluate.policy import load_policy

    changes = {f"search_options.{name}": value for name, value in _given_options(args).items()}
    changes |= {"data.corpus": "", "search": args.search} if args.search else {}
    changes |= {} if args.top_k is None else {"agent.top_k": args.top_k}
    flags = [*(f"--config.{name}={value}" for name, value in changes.items()), *args.overrides]
    with (
        stopping_on_signals(),
        AgentServer(PurePath(args.model).name or "agent", args.host, args.port) as server,  # a taken port shows first
        load_policy(args.model, flags, config=args.config, verbose=True, trust=args.trust) as policy,
    ):
        print(f"Serving {args.model} at {server.url}", file=sys.stderr, flush=True)
        server.answer_with(policy.ask, _WAVES * policy.config.engine.slots, policy.chat)
