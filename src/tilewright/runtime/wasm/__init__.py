"""Programs for WebAssembly: linking their objects into a module, and running that in Node.js.

`engine.js` and `worker.js` run a module, here and in every export for the web.
"""

TRIPLE = "wasm32-unknown-unknown"
# What every engine with SIMD has. Atomics are valid on memory that is not shared, so one module serves both.
FEATURES = ("atomics", "bulk-memory", "mutable-globals", "nontrapping-fptoint", "sign-ext")
