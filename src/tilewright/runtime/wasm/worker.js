// One of the pool's threads. Its first message has the module, and its second the function to run for good.

import { fromNode, imports, inNode } from "./engine.js";

let exports;

async function receive(port, message) {
  if (exports) return exports.tw_thread(...message);
  try {
    ({ exports } = await WebAssembly.instantiate(message.module, imports(message.memory)));
    exports.__stack_pointer.value = message.stack;
    port.postMessage(null);
  } catch (error) {
    port.postMessage({ message: String(error) });
  }
}

if (inNode) {
  fromNode("worker_threads").then(({ parentPort: port }) => port.on("message", (message) => receive(port, message)));
} else {
  self.onmessage = (event) => receive(self, event.data);
}
