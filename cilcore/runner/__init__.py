"""`cil run`: the planner and the engine in one process, with a directory as the job store.

It imports `learn` and the layers below it, and uses no database, message queue or HTTP.
"""
