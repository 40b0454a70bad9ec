"""What a config's files and import paths hold, read once for a run."""

from typing import Any

from ml_collections import ConfigDict

from mrsearch_jax.config.saving import as_json
from mrsearch_jax.evaluate.scoring import check_same_job
from mrsearch_jax.runtime import multihost
from mrsearch_jax.step.parts import Recipe
from mrsearch_jax.tasks import make_task
from mrsearch_jax.tasks.world import CORPUS
from mrsearch_jax.workdir.formats import questions_digest
from mrsearch_jax.workdir.identity import Identity


class Inputs:
    def __init__(self, config: ConfigDict, parent: "Inputs | None" = None) -> None:
        """A fork takes its parent's questions if it names the same files, which may be long."""
        self.task = make_task(config)
        self.recipe: Recipe = Recipe(config, parent.recipe if parent else None)
        self._files = (
            not config.env.name and "world:" not in config.data.train + config.data.eval and config.data.to_dict()
        )
        if parent and self._files and self._files == parent._files:
            self.questions: Any = parent.questions
            self.held_out: Any = parent.held_out
        else:
            self.questions, self.held_out = self.task.training_questions(), self.task.held_out(config.data.eval_limit)
        saved, digest = as_json(config), questions_digest(self.questions)
        generated = config.data.corpus == CORPUS and self.task.world.passages  # type: ignore[attr-defined]
        self.corpus = (generated or config.data.corpus, saved["env"]["catalogue"], saved["search_options"]["encoder"])
        code = {field: part.digest for field, part in (self.task.parts() | self.recipe.parts).items() if part.digest}
        held_out = {name: questions_digest(questions) for name, questions in self.held_out.items()}
        self.identity = Identity(saved, {"training questions": digest}, code, held_out)
        check_same_job(config, self.held_out)
        multihost.check_same({"training questions": digest} | {f"the code of {field}": code[field] for field in code})
