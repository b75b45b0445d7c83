"""One self-contained page about a model: its times, tuning, fusion, memory and kernels.

In: a model, a device and the options of compiling. Out: findings, and the HTML that shows them.
"""
