"""Pick schedules by measuring them.

In: a model's tasks and a budget. Out: records, appended to a file as they come, which compiling reads.

`session` runs it all. `tuner` gives heats to tasks, `search`, `learned` and `evolution` pick candidates,
`builder` compiles them, `heats` has a `rig` race and check them, and `finals` has the last word.
"""
