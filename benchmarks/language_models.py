"""Language models against llama.cpp and ONNX Runtime GenAI: speed, accuracy and peak memory.

A contestant is a function that starts a sequence, and returns a function that feeds it tokens.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
CONTEXT, LENGTHS, STEPS, WINDOW = 2048, (32, 1024), 24, 1024
FILES = ("Q4_0.gguf", "genai-int4", "Q4_K_M.gguf", "Q8_0.gguf")


def llama(path, threads, flash):
    from llama_cpp import Llama

    counts = {"n_ctx": CONTEXT, "n_threads": threads, "n_threads_batch": threads}
    model = Llama(str(path), flash_attn=flash, verbose=False, **counts)

    def start():
        model.reset()
        return model.eval

    return start


def genai(folder, threads):
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = og.Model(config)

    def start():
        options = og.GeneratorParams(model)
        options.set_search_options(max_length=CONTEXT)
        generator = og.Generator(model, options)
        return lambda tokens: generator.append_tokens(np.array(tokens, np.int32))

    return start


def ours(path, threads):
    import tilewright as tw

    model = tw.LanguageModel(path, threads=threads)
    return lambda: model.start().feed


def contestants(path):
    """llama.cpp's flash attention wins at some lengths and loses at others, so it races both ways."""
    if path.is_dir():
        return {"ours": ours, "genai": genai}
    return {
        "ours": ours,
        "llama.cpp": lambda *given: llama(*given, flash=False),
        "llama.cpp flash": lambda *given: llama(*given, flash=True),
    }


def turn(start, length):
    """Tokens a second, of a prompt and of decoding after it."""
    feed, times = start(), []
    for tokens in [[100 + 7 * i for i in range(length)], *([200 + i] for i in range(STEPS))]:
        before = time.perf_counter()
        feed(tokens)
        times.append(time.perf_counter() - before)
    return length / times[0], 1 / statistics.median(times[1:])


def speed(paths, args):
    """Q4_0 and genai-int4 are each held against the fastest peer on either file."""
    from peers import settle

    starts = {
        (path.name, who): make(path, args.threads)
        for path in paths
        for who, make in contestants(path).items()
    }
    rates = {key: [] for key in starts}
    for _ in range(args.rounds):
        rounds = {key: [] for key in starts}
        for length in LENGTHS:
            for key, start in starts.items():
                rounds[key] += turn(start, length)
                settle()
        for key, row in rounds.items():
            rates[key].append([*row[::2], *row[1::2]])
    print("| File | Runtime | Prompt of 32 | Prompt of 1,024 | Decode after 32 | Decode after 1,024 |")
    for (name, who), rows in rates.items():
        cells = [f"{n:.0f}" for n in np.median(rows, axis=0)]
        if who == "ours":
            alike = FILES[:2] if name in FILES[:2] else [name]
            rivals = [x for key, x in rates.items() if key[0] in alike and key[1] != "ours"]
            ratios = np.min([np.median(np.divide(rows, x), axis=0) for x in rivals], axis=0)
            cells = [f"{cell} ({ratio:.2f}x)" for cell, ratio in zip(cells, ratios)]
        print(f"| {name} | {who} | {' | '.join(cells)} |")


def gguf_logits(path, folder, threads):
    """Functions from tokens to all their logits: of the dequantised float32 model, and of the peer."""
    import gguf
    from llama_cpp import Llama

    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(
        wide := folder / "float32.gguf", reader.fields["general.architecture"].contents()
    )
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def of(file, **options):
        counts = {"n_ctx": WINDOW, "n_threads": threads, "n_threads_batch": threads}
        model = Llama(str(file), logits_all=True, verbose=False, **counts, **options)

        def logits(tokens):
            model.reset()
            model.eval(tokens)
            return model.scores[: len(tokens)].copy()

        return logits

    return of(wide, type_k=0, type_v=0), of(path)


def onnx_logits(path, folder, threads):
    """As `gguf_logits`. With an accuracy_level of 1, ONNX Runtime multiplies in float32."""
    import onnx
    import onnxruntime

    model = onnx.load(path / "model.onnx")
    for attribute in (x for node in model.graph.node for x in node.attribute if x.name == "accuracy_level"):
        attribute.i = 1
    onnx.save(model, wide := folder / "float32.onnx", save_as_external_data=True)
    width = json.loads((path / "genai_config.json").read_text())["model"]["decoder"]["head_size"]

    def of(file):
        session = onnxruntime.InferenceSession(file)
        pasts = {x.name: np.zeros((1, x.shape[1], 0, width), "f4") for x in session.get_inputs()[2:]}
        return lambda tokens: session.run(
            ["logits"],
            {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), "i8"), **pasts},
        )[0][0]

    return of(wide), of(path / "model.onnx")


def log_softmax(logits):
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)


def accuracy(paths, args):
    """Over three passages of Python's language reference, which comes with Python."""
    from pydoc_data.topics import topics

    import tilewright as tw

    print("| File | Our KL divergence | The peer's | Our top token agrees | The peer's |")
    for path in paths:
        model, found = tw.LanguageModel(path, threads=args.threads), []
        with tempfile.TemporaryDirectory() as folder:
            exact, peer = (onnx_logits if path.is_dir() else gguf_logits)(path, Path(folder), args.threads)
            for topic in ("execmodel", "types", "formatstrings"):
                tokens, feed = model.encode(" ".join(topics[topic].split()))[:WINDOW], model.start().feed
                wanted = log_softmax(exact(tokens))
                both = [log_softmax(x) for x in (np.array([feed([n]) for n in tokens]), peer(tokens))]
                found.append([(np.exp(wanted) * (wanted - x)).sum(axis=1).mean() for x in both])
                found[-1] += [(x.argmax(axis=1) == wanted.argmax(axis=1)).mean() for x in both]
        print(
            "| {} | {:.5f} | {:.5f} | {:.1%} | {:.1%} |".format(path.name, *np.mean(found, axis=0)),
            flush=True,
        )


def memory(paths, args):
    """Each is a fresh process that reads 1,024 tokens and decodes. Ours finds its model in the cache."""
    print("| File | Runtime | Peak MB |")
    for path in paths:
        ours(path, args.threads)
        for who in contestants(path):
            command = [
                sys.executable,
                __file__,
                path.parent,
                path.name,
                "--threads",
                str(args.threads),
                "--alone",
                who,
            ]
            peak = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            print(f"| {path.name} | {who} | {peak * 1024 / 1e6:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what make_llms.py wrote")
    parser.add_argument("files", nargs="*", help=f"default: {', '.join(FILES)}")
    parser.add_argument("--measure", choices=("speed", "accuracy", "memory"), default="speed")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    paths = [args.folder / name for name in args.files or FILES]
    if args.alone:
        turn(contestants(paths[0])[args.alone](paths[0], args.threads), LENGTHS[-1])
        print(next(x.split()[1] for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x))
    else:
        {"speed": speed, "accuracy": accuracy, "memory": memory}[args.measure](paths, args)


if __name__ == "__main__":
    main()
