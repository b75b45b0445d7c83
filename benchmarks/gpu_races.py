"""The jobs that gpu.py starts. The networks are the real architectures at batch 1, with random weights.

Both sides replay a CUDA graph and are timed by the device's clock, with their inputs already there. PyTorch
gets its best form: batch norms folded, cuDNN's autotuner on, fused attention, and the faster memory format.
In float32 it keeps its default of TF32 convolutions, which round more than ours do. Where it has no CUDA or
ROCm device it runs on the CPU, and the result says so.

The decoder has SmolLM2-135M's sizes. Ours has weights of 4 bits, and PyTorch's the same ones in float16. Both
are timed by the host's clock, from tokens on the host to logits there.

Each round times the peer, then us, then the peer again, which shows the noise. An error is against float64.
"""

import copy
import json
import statistics
import sys
import time
import warnings
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from gpu import ROOT, note
from torch import nn
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as attention

import tilewright as tw
from tilewright.bench import peers, rounds
from tilewright.runtime import default_threads, engine_of
from tilewright.runtime.model import profile

PASSES = 10  # in one timing
MOST_ERROR = {"float32": 1e-3, "cpu": 1e-3}  # of the largest output; any other precision may have 0.05


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        layers = (inputs, width, 1), (width, width, 3, stride, 1), (width, 4 * width, 1)
        self.first, self.second, self.third = (nn.Conv2d(*layer) for layer in layers)
        self.shortcut = nn.Conv2d(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, x):
        return (self.third(self.second(self.first(x).relu()).relu()) + self.shortcut(x)).relu()


def resnet50(small):
    layers, inputs = (
        [nn.Conv2d(3, width := 8 if small else 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)],
        width,
    )
    for stage, blocks in enumerate((1,) if small else (3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    for layer in (
        x for x in network.modules() if isinstance(x, nn.Conv2d)
    ):  # so that no activation dies away
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return network, torch.randn(1, 3, *[16 if small else 224] * 2)


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        self.qkv, self.out, self.up, self.down = (nn.Linear(*pair) for pair in sizes)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = (y.reshape(1, x.shape[1], -1, 64).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        x = self.first(x + self.out(attention(q, k, v).transpose(1, 2).flatten(2)))
        return self.second(x + self.down(functional.gelu(self.up(x))))


class Bert(nn.Module):
    def __init__(self, words, tokens, width, layers):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.randn(tokens, width))
        self.layers = nn.Sequential(nn.LayerNorm(width), *(Encoder(width) for _ in range(layers)))

    def forward(self, ids):
        return self.layers(self.words(ids) + self.places)


def bert(small):
    words, tokens, *_ = sizes = (50, 8, 64, 1) if small else (30522, 128, 768, 12)
    return Bert(*sizes), torch.randint(words, (1, tokens))


class Decoder:
    """A `TinyGguf` in PyTorch, with merged projections and a cache of a fixed size."""

    def __init__(self, model, room, like):
        weights = {name: torch.from_numpy(x).to(**like) for name, x in model.weights.items()}
        self.model, self.table, self.last = model, weights["token_embd.weight"], weights["output_norm.weight"]
        parts = "attn_norm", "attn_q attn_k attn_v", "attn_output", "ffn_norm", "ffn_gate ffn_up", "ffn_down"
        self.layers = [
            [torch.cat([weights[f"blk.{n}.{name}.weight"] for name in names.split()]) for names in parts]
            for n in range(model.layers)
        ]
        self.caches = torch.zeros(model.layers, 2, 1, model.groups, room, model.width, **like)
        self.places = torch.arange(room, device=like["device"])
        steps = 5000 ** -(torch.arange(0, model.width, 2, device=like["device"]) / model.width)
        self.turns = torch.exp(1j * self.places[:, None, None] * steps)

    def __call__(self, tokens, places):
        """Several tokens must be the first ones."""
        model, x, turns, count = self.model, self.table[tokens], self.turns[places], len(tokens)
        seen = (self.places <= places[-1])[None]
        for (first, qkv, out, second, gate_up, down), (keys, values) in zip(self.layers, self.caches):
            heads = functional.linear(self.norm(x, first), qkv).reshape(count, -1, model.width)
            pairs = torch.view_as_complex(heads[:, : -model.groups].float().unflatten(-1, (-1, 2)))
            turned = torch.view_as_real(pairs * turns).flatten(2).to(x.dtype)
            q, k, v = (
                y.transpose(0, 1)[None] for y in (*turned.split(model.heads, 1), heads[:, -model.groups :])
            )
            keys.index_copy_(2, places, k)
            values.index_copy_(2, places, v)
            if (
                count == 1
            ):  # the fused kernels that take a mask take no groups, so a group's heads are its rows
                mixed = attention(q.reshape(1, model.groups, -1, model.width), keys, values, seen)
            else:
                mixed = attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
            x = x + functional.linear(mixed.reshape(count, -1), out)
            gate, up = functional.linear(self.norm(x, second), gate_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(self.norm(x[-1], self.last), self.table).float()

    @staticmethod
    def norm(x, weight):
        return functional.rms_norm(x, weight.shape, weight, 1e-5)


class Job(SimpleNamespace):
    """With the settings that gpu.py gives. The precision "cpu" is float32 on the CPU."""

    @property
    def stem(self):
        return Path(self.folder, f"{self.workload}-{self.precision}")

    @property
    def device(self):
        return "cuda" if self.target != "metal" and torch.cuda.is_available() else "cpu"

    def file(self, suffix):
        return self.stem.with_suffix(suffix)

    def build(self):
        start = time.perf_counter()
        if self.workload == "decoder":
            self.decoder()
            tw.LanguageModel(self.file(".gguf"), target=self.target).save(self.file(".tw"))
        else:
            self.compile()
        note(self.output, built=self.stem.name, seconds=time.perf_counter() - start)

    def compile(self, records=None):
        """To a .tw file."""
        source, options = self.source()
        make = tw.build if isinstance(source, list) else tw.compile
        make(source, records=records, **options).save(self.file(".tw"))

    def source(self):
        if self.workload.startswith("matmul"):
            a, b = (tw.te.placeholder(self.matrices().shape[1:], self.precision, name) for name in "ab")
            return [a, b, tw.ops.matmul(a, b)], {"target": self.target}
        if not self.file(".onnx").exists():
            network, x = self.network()
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    network, (x,), self.file(".onnx"), input_names=["x"], opset_version=17, dynamo=False
                )
        options = {} if self.precision == "cpu" else {"target": self.target, "precision": self.precision}
        return self.file(".onnx"), options

    def matrices(self):
        size = int(self.workload.partition("-")[2]) // (64 if self.small else 1)
        return torch.randn(2, size, size, generator=torch.manual_seed(0))

    def network(self):
        torch.manual_seed(0)
        network, x = {"resnet50": resnet50, "bert": bert}[self.workload](self.small)
        return network.eval(), x

    def decoder(self):
        sys.path.append(str(ROOT / "tests"))
        from tiny_decoders import BYTE_PAIRS, TOKENS, TinyGguf

        sizes = {
            "hidden": 576,
            "inner": 1536,
            "heads": 9,
            "groups": 3,
            "width": 64,
            "layers": 30,
            "context": 2048,
        }
        more = [f"<{n}>" for n in range(0 if self.small else 49152 - len(TOKENS))]
        vocabulary = BYTE_PAIRS | {
            "tokens": TOKENS + more,
            "token_type": BYTE_PAIRS["token_type"] + [1] * len(more),
        }
        model = TinyGguf(**({"layers": 1} if self.small else sizes))
        model.write(self.file(".gguf"), vocabulary)
        return model

    def race(self, title="untuned"):
        if not self.file(".tw").exists():
            self.build()
        if self.workload == "decoder":
            return self.race_decoder()
        like = {"device": self.device, "dtype": getattr(torch, self.precision)}
        if self.workload.startswith("matmul"):
            a, b = self.matrices().to(**like)
            want, forms = a.double() @ b.double(), [lambda: a @ b]
            feeds = {name: x.cpu().float().numpy().astype(self.precision) for name, x in zip("ab", (a, b))}
        else:
            network, x = self.network()
            feeds, want = {"x": x.numpy()}, placed(network, x, device=self.device, dtype=torch.float64)()
            formats = (torch.contiguous_format, torch.channels_last)[: 1 + (x.ndim == 4)]
            forms = [placed(network, x, **like, memory_format=memory) for memory in formats]
        model = tw.load(self.file(".tw"))
        (got,), executable = model.run(feeds).values(), engine_of(model).open()
        peer = min(map(self.device_timer, forms), key=lambda timer: min(timer() for _ in range(3)))

        def ours():
            executable.time(PASSES)  # which keeps the device busy while the timed one is launched
            return executable.time(PASSES)

        whole_call = min(engine_of(model).time(feeds, 2 if self.small else 10))
        self.compare(title, peer, ours, got, want.cpu().numpy(), with_host_arrays_us=whole_call * 1e6)
        if engine_of(model).program.steps:
            self.note_profile(title, model, feeds)

    def race_decoder(self):
        decoder, prompt, steps = self.decoder(), 8 if self.small else 256, 2 if self.small else 32
        tokens, sequence = np.arange(prompt + steps) % 250 + 2, tw.LanguageModel(self.file(".tw")).start()
        like = {"device": self.device, "dtype": torch.float16 if self.device == "cuda" else torch.float32}
        theirs, want = Decoder(decoder, len(tokens), like), decoder.logits(tokens)
        given = torch.from_numpy(np.stack([tokens, np.arange(len(tokens))]))
        for title, spans in {
            f"a prompt of {prompt}": [(0, prompt)],
            f"{steps} steps after it": [(at, at + 1) for at in range(prompt, len(tokens))],
        }.items():
            room = given[:, slice(*spans[0])].to(self.device, copy=True)
            replay = self.replayed(lambda room=room: theirs(*room), 1)

            def peer(spans=spans, room=room, replay=replay):
                for start, stop in spans:
                    room.copy_(given[:, start:stop])
                    logits = replay().cpu()
                return logits.numpy()

            def ours(spans=spans):
                sequence.truncate(spans[0][0])
                return [sequence.feed(tokens[start:stop]) for start, stop in spans][-1]

            last = want[spans[-1][1] - 1]
            self.compare(
                title, host_timer(peer), host_timer(ours), ours(), last, peer_error=error(peer(), last)
            )
        model = tw.load(self.file(".tw"))
        state = engine_of(model).grown_state(None, len(tokens))
        self.note_profile("one step", model, {"tokens": tokens[:1], "position": prompt, "state": state})

    def race_on_cpu(self):
        if not self.file(".tw").exists():
            self.build()
        network, x = self.network()
        feeds, want = {"x": x.numpy()}, placed(network, x, dtype=torch.float64)().numpy()
        for threads in sorted({default_threads(), max(default_threads() // 4, 1)}, reverse=True):
            model, theirs = (
                tw.load(self.file(".tw"), threads),
                peers.onnxruntime(self.file(".onnx"), feeds, threads),
            )
            runs = {"peer": theirs, "ours": lambda model=model: model.run(feeds), "again": theirs}
            peer, ours, again = rounds.race(runs, budget=self.seconds / 8).values()
            self.note_race(
                f"{threads} threads",
                error(*model.run(feeds).values(), want),
                peer="ONNX Runtime",
                peer_us=peer["median_ms"] * 1e3,
                our_us=ours["median_ms"] * 1e3,
                speed=rounds.paired(peer, ours),
                noise=rounds.paired(peer, again),
                clean_rounds=ours["clean_rounds"],
            )

    def tune(self):
        """The records are kept even if there is no time to race, since estimates are fitted to them."""
        (source, options), records = self.source(), self.file(".records")
        try:
            tw.tune(source, records=records, seconds=self.seconds / 2, quiet=True, **options)
        finally:
            note(
                self.output,
                records=self.stem.name,
                lines=records.read_text().splitlines() if records.exists() else [],
            )
        self.compile(records)
        self.race("tuned")

    def replayed(self, function, passes):
        """A function that queues so many calls at once, and gives the last one's result."""
        if self.device == "cpu":
            return lambda: [function() for _ in range(passes)][-1]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                function()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            result = [function() for _ in range(passes)][-1]
        return lambda: graph.replay() or result

    def device_timer(self, function):
        replay = self.replayed(function, PASSES)
        if self.device == "cpu":
            return lambda: host_timer(replay)() / PASSES

        def seconds():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            replay()  # which keeps the device busy while the timed one is launched
            start.record()
            replay()
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) / 1e3 / PASSES

        return seconds

    def compare(self, title, peer, ours, got, want, **more):
        times, deadline = [], time.perf_counter() + min(self.seconds / 10, 3)
        while len(times) < 3 or (len(times) < 24 and time.perf_counter() < deadline):
            times.append((peer(), ours(), peer()))
        speed, noise = (statistics.median(x[0] / x[n] for x in times) for n in (1, 2))
        peer_us, our_us = (statistics.median(x[n] for x in times) * 1e6 for n in (0, 1))
        figures = {"peer_us": peer_us, "our_us": our_us, "speed": speed, "noise": noise, "rounds": len(times)}
        name = torch.cuda.get_device_name() if self.device == "cuda" else "the CPU"
        self.note_race(title, error(got, want), peer=f"PyTorch on {name}", **figures, **more)

    def note_race(self, title, error, **facts):
        kind = "4 bits" if self.workload == "decoder" else self.precision
        note(self.output, race=f"{self.workload}, {kind}, {title}", error=error, **facts)
        assert error < MOST_ERROR.get(self.precision, 0.05), f"our answer is wrong, by {error:.1e}"

    def note_profile(self, title, model, feeds):
        model.run(feeds)
        note(
            self.output,
            profile=f"{self.stem.name}, {title}",
            kernels=[*map(asdict, profile(model, feeds, 3))],
        )


def placed(network, x, **form):
    """A call of a copy of the network, in that form."""
    x = x.to(**form) if x.is_floating_point() else x.to(form.get("device", "cpu"))
    network = copy.deepcopy(network).to(**form)
    return lambda: network(x)


def host_timer(function):
    return lambda: rounds.burst(function, 0)[0]


def error(got, want):
    return float(np.abs(got.astype("float64") - want).max() / np.abs(want).max())


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    with torch.no_grad():
        getattr(Job(**json.loads(sys.argv[2])), sys.argv[1])()
