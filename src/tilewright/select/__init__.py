"""Selection: an algorithm and a schedule for each kernel, by the cost model or from tuning records.

In: a `Partition`, what a back end offers, and perhaps records. Out: a `Schedule` for each fusion group.
Nothing here measures. The tuner sits above the compiler, and writes the records that are read here.
"""
