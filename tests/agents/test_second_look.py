"""The `second_look` teacher, and mistakes that are shown but not learnt."""

import random
from collections import Counter

import pytest
from toys import SMOL, Shelf, make_config_for

from mrsearch_jax.agents.teachers import demonstrate
from mrsearch_jax.config.loading import make_config
from mrsearch_jax.data import Question
from mrsearch_jax.data.mixture import Mixture
from mrsearch_jax.errors import UserError
from mrsearch_jax.search import Hit
from mrsearch_jax.tasks.search import SearchTask
from mrsearch_jax.train.warm_start import teaching
from mrsearch_jax.workdir.models import Model

QUESTION = Question("q", "Who found radium in Central Europe?", ("Marie Curie",))
WITHOUT = "It was mined in Central Europe from 1898, said Niels Bohr to Planck."
WITH = "It was found by Marie Curie, and named by Pierre Curie for Niels Bohr."
UNANSWERABLE = Question("u", "Who found tin?", ("Nobody",))


@pytest.fixture(scope="module")
def model():
    return Model(SMOL, make_config_for(SMOL, context_tokens=512))


def make_task(*passages, episodes=2, max_turns=2, teacher="second_look"):
    agent = {"max_turns": max_turns, "turn_tokens": 50, "top_k": 1, "observation_tokens": 99, "unseen_passages": True}
    fields = {"episodes": episodes, "context_tokens": 512, "agent": agent, "warm_start": {"teacher": teacher}}
    return SearchTask(make_config(fields | {"search": Shelf("Radium", *passages)}))


def lessons(model, task, seeds):
    with task.opened(None):
        spec = task.rollout_spec(model.chat, "warm start")
        return [demonstrate(spec, task.teacher, QUESTION, random.Random(seed)) for seed in range(seeds)]


def test_a_wrong_first_answer_is_in_the_context_but_is_not_learnt(model):
    task = make_task(WITHOUT, WITH)
    with task.opened(None):
        calls = teaching(task, model, Mixture([[QUESTION]]))[0](QUESTION, 0.5)
    search = "<search>Who found radium in Central Europe</search>"
    assert [model.chat.decode(call.ids) for call in calls] == [search, search, "<answer>Marie Curie</answer>"]
    # It is no number, it is not in the question, and it has as many words as the right one.
    assert "<answer>Niels Bohr</answer>" in model.chat.decode(calls[-1].context)


@pytest.mark.parametrize("teacher", ["second_look", "search_once"])
def test_a_question_whose_search_would_be_cut_gives_way_to_another(model, teacher):
    task = make_task(WITH, WITH, teacher=teacher)
    long = Question("long", "Who, " + "as many have asked, " * 20 + "found radium?", ("Marie Curie",))
    with task.opened(None):
        calls = teaching(task, model, Mixture([[QUESTION]]))[0](long, 0.5)
        assert (calls[0].argument, calls[-1].argument) == ("Who found radium in Central Europe", "Marie Curie")
        with pytest.raises(UserError, match=r"turns fit config\.agent\.turn_tokens, 50"):
            teaching(task, model, Mixture([[long]]))[0](long, 0.5)


def test_a_third_of_first_answers_are_misread_and_none_of_the_last(model):
    played = lessons(model, make_task(WITH, "Nothing is here."), 300)
    answers = Counter(tuple(call.argument for call in calls if call.action == "answer") for calls in played)
    assert answers.keys() == {("Marie Curie",), ("Marie Curie", "Marie Curie")}
    assert answers["Marie Curie",] == pytest.approx(100, abs=25)  # three standard deviations
    contexts = [model.chat.decode(calls[-1].request.context) for calls in played]
    assert not any("<answer>Pierre Curie" in context for context in contexts)  # which is half right


def test_a_single_episode_makes_all_its_searches_and_is_never_misread(model):
    for calls in lessons(model, make_task(WITH, WITHOUT, episodes=1, max_turns=3), 20):
        assert [call.action for call in calls] == ["search", "search", "answer"]
        assert calls[-1].argument == "Marie Curie"


def test_a_question_that_the_passages_do_not_answer_gives_way_to_another(model):
    task = make_task(WITHOUT, WITH)
    with task.opened(None):
        teach, _ = teaching(task, model, Mixture([[UNANSWERABLE] * 3 + [QUESTION]]))
        assert {teach(UNANSWERABLE, seed / 10)[-1].argument for seed in range(10)} == {"Marie Curie"}
        with pytest.raises(UserError, match="nothing to show for 1000 questions in a row"):
            teaching(task, model, Mixture([[UNANSWERABLE]]))[0](UNANSWERABLE, 0.5)


class Encyclopedia:
    PAGES = (("Radium", "It was named in Paris by the wife of Pierre Curie."), ("Pierre Curie", "He wed Marie Curie."))

    def search(self, queries, top_k):
        hits = [Hit(title, title, text, 1.0) for title, text in (*self.PAGES, ("Paris", "It is a city."))]
        return [sorted(hits, key=lambda hit: hit.title.lower() not in query.lower())[:top_k] for query in queries]


def test_follow_up_searches_for_the_name_that_leads_to_the_answer(model):
    task = SearchTask(make_task(teacher="follow_up").config.with_values({"search": Encyclopedia()}))
    (calls,) = lessons(model, task, 1)
    assert [call.argument for call in calls] == ["Who found radium in Central Europe", "Pierre Curie", "Marie Curie"]
