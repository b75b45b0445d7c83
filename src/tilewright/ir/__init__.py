"""The data that the compiler works on, with its printers and its evaluator.

In: formulas, from `te`. Out: stages for a schedule to arrange, and the loops that it lowers to.
`index` and `expr` are the expressions, `bounds` is interval analysis on them, `stage` is what is computed,
`layout` how it is stored, and `loops` the statements. `evaluate` runs stages with NumPy.
"""
