"""Whole jobs, and the parts that they share. Start reading at train.py, and then step.py.

commands     train (with warm_start), evaluate, ask, export, bench (with profiling)
the step     step, sampler, rows
its inputs   setup joins models and tasks (search_task, game_task, retrieval)
a folder     workdir, lease
many hosts   job starts and ends them; hosts is what they do together
for people   display, curve
"""
