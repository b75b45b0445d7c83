// The model "@name@", as Tilewright exported it. @name@.d.ts describes the interface.

import { loadModel } from "./@name@_runtime/model.js";
import { create } from "./@name@_runtime/@script@";

const description = @description@;

export function load(options = {}) {
  const weights = new URL("./@name@.weights", import.meta.url);
  return loadModel(description, create, [@files@], weights, options);
}
