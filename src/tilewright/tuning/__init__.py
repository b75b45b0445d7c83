"""Pick schedules by measuring them. This package sits on top of the compiler, which never imports it.

In: a model or a kernel's task, and a budget. Out: records, appended to a file that `select` reads.

`tuner` gives each batch of trials to a task, whose `search` picks candidates with the `cost_model`. The
`measurer` compiles them, has a `runner` do the `timing`, and checks winners against the `reference`.
"""
