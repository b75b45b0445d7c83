"""Rewrite each statement of inline PTX as a call of its emulator in `native/ptx.h`."""

import re
from collections.abc import Iterator

from gpu_shim.compiler import KernelError

_STRING = r'"(?:[^"\\]|\\.)*"'
_MMA_OF_BYTES = r"mma\.sync\.aligned\.m(8n8k16|16n8k32)\.row\.col\.s32\.([su])8\.([su])8\.s32"
_TYPES = {"h": "ushort", "r": "uint", "l": "unsigned long", "f": "float"}


def emulate(text: str) -> str:
    """Every line keeps its number."""
    pieces, position = [], 0
    for found in re.finditer(r"\basm\s*(?:volatile\s*)?\(", text):
        end = next(i for i, depth in _depths(text, found.end()) if depth < 0)
        inside = text[found.end() : end]
        pieces += [text[position : found.start()], f"do {{ {_Statement(inside).emulated()} }} while (0)"]
        pieces.append("\n" * inside.count("\n"))
        position = end + 1
    return "".join(pieces) + text[position:]


def _depths(text: str, start: int = 0) -> Iterator[tuple[int, int]]:
    """The position of each mark of punctuation outside strings, and how many brackets are open after it."""
    depth = 0
    for token in re.compile(rf"{_STRING}|[][(){{}},:]").finditer(text, start):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        yield token.start(), depth


def _split(text: str, separator: str) -> list[str]:
    cuts = [i for i, depth in _depths(text) if depth == 0 and text[i] == separator]
    return [text[a + 1 : b].strip() for a, b in zip([-1, *cuts], [*cuts, len(text)])]


def _signs(*letters: str) -> list[int]:
    return [int(letter == "s") for letter in letters]


class _Statement:
    def __init__(self, inside: str) -> None:
        template, *sections = _split(" ".join(inside.split()), ":")
        bindings = [binding for section in sections[:2] for binding in _split(section, ",") if binding]
        self.bindings = [re.fullmatch(r'"([=+]?)(\w)" ?(\(.*\))', binding).groups() for binding in bindings]
        self.code = re.sub(r"\\[nt]", " ", "".join(s[1:-1] for s in re.findall(_STRING, template))).strip()
        self.predicates: dict[str, str] = {}

    def emulated(self) -> str:
        code = self.code[1:-1] if self.code.startswith("{") else self.code
        instructions = (text.strip().partition(" ") for text in code.split(";") if text.strip())
        return " ".join(self._instruction(name, _split(rest, ",")) for name, _, rest in instructions)

    def _instruction(self, name: str, operands: list[str]) -> str:
        read, write = self._read, self._write
        match name, operands:
            case (".reg", _) | ("griddepcontrol.wait" | "griddepcontrol.launch_dependents", [""]):
                return ""
            case "setp.ne.b32", [predicate, x, y]:
                self.predicates[predicate] = f"({read(x, 'r')} != {read(y, 'r')})"
                return ""
            case "cvt.f32.f16", [result, half]:
                return f"{write(result, 'f')} = __builtin_bit_cast(_Float16, {read(half, 'h')});"
            case "cvt.rn.f16.f32", [result, x]:
                return f"{write(result, 'h')} = {self._narrow(x)};"
            case "cvt.rn.f16x2.f32", [result, upper, lower]:
                return f"{write(result, 'r')} = (uint){self._narrow(upper)} << 16 | {self._narrow(lower)};"
            case "cp.async.commit_group", [""]:
                return "ptx_copy_commit();"
            case "cp.async.wait_group", [groups]:
                return f"ptx_copy_wait({read(groups, 'n')});"
            case "fence.proxy.async" | "fence.proxy.async.shared::cta", [""]:
                return "ptx_proxy_fence();"
            case "wgmma.fence.sync.aligned", [""]:
                return "ptx_wgmma_fence();"
            case "wgmma.commit_group.sync.aligned", [""]:
                return "ptx_wgmma_commit();"
            case "wgmma.wait_group.sync.aligned", [groups]:
                return f"ptx_wgmma_wait({read(groups, 'n')});"
        if found := re.fullmatch(r"cp\.async\.c[ag]\.shared\.global(\.L2::\d+B)?", name):
            return self._copy(*operands)
        if found := re.fullmatch(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16", name):
            call = f"ptx_ldmatrix({self._address(operands[1], 'r')}, {found[1]}, {int(bool(found[2]))})"
            return self._scatter(operands[0], int(found[1]), "r", call)
        if found := re.fullmatch(
            r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(b?)f16\.\2f16\.f32", name
        ):
            depth = int(found[1])
            return self._mma(f"ptx_mma({depth}, {len(found[2])}", (depth // 4, depth // 8, 4), "f", *operands)
        if found := re.fullmatch(_MMA_OF_BYTES, name):
            (rows, depth), signs = map(int, found[1].split("n8k")), _signs(found[2], found[3])
            counts = rows * depth // 128, depth // 16, rows // 4
            return self._mma(f"ptx_mma_bytes({rows}, {depth}, {signs[0]}, {signs[1]}", counts, "r", *operands)
        if found := re.fullmatch(r"dp4a\.([su])32\.([su])32", name):
            (a, b, c), signs = (read(x, "r") for x in operands[1:]), _signs(found[1], found[2])
            return f"{write(operands[0], 'r')} = shim_dot({signs[0]}, {a}, {signs[1]}, {b}, {c});"
        if found := re.fullmatch(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?)f16\.\2f16", name):
            return self._wgmma(int(found[1]), len(found[2]), *operands)
        raise KernelError(f"the shim has no emulator for `{name} {', '.join(operands)}`")

    def _copy(self, to: str, source: str, size: str, source_size: str = "") -> str:
        to, source = self._address(to, "r"), self._address(source, "l")
        sizes = f"{self._read(size, 'n')}, {self._read(source_size or size, 'r')}"
        return f"ptx_copy({to}, (const void*)({source}), {sizes});"

    def _mma(self, start: str, counts: tuple[int, int, int], kind: str, d: str, *operands: str) -> str:
        """`counts` are the registers of a, b and c, and `kind` is the constraint of the sums."""
        vectors = []
        scalars = "uint", "uint", "float" if kind == "f" else "int"
        for operand, count, own, scalar in zip(operands, counts, "rr" + kind, scalars, strict=True):
            registers = [f"({scalar}){self._read(x, own)}" for x in self._vector(operand, count)]
            vectors.append(f"{scalar}4{{{', '.join([*registers, *'0' * (4 - count)])}}}")
        return self._scatter(d, counts[2], kind, f"{start}, {', '.join(vectors)})")

    def _wgmma(self, columns: int, brain: int, d: str, a: str, b: str, adds: str, *immediates: str) -> str:
        sums = ", ".join(f"&{self._bound(r, 'f', ('+',))}" for r in self._vector(d, columns // 2))
        a_sign, b_sign, a_transposed, b_transposed = (self._read(x, "n") for x in immediates)
        return (
            f"float* const shim_sums[] = {{{sums}}}; ptx_wgmma({columns}, {brain}, shim_sums, "
            f"{self._read(a, 'l')}, {self._read(b, 'l')}, "
            f"{self.predicates.get(adds) or self._read(adds, 'n')}, "
            f"{a_sign} * {b_sign}, {a_transposed}, {b_transposed});"
        )

    def _scatter(self, operand: str, count: int, kind: str, call: str) -> str:
        stores = (
            f"{self._write(r, kind)} = shim_result[{n}];" for n, r in enumerate(self._vector(operand, count))
        )
        return f"auto shim_result = {call}; {' '.join(stores)}"

    def _vector(self, operand: str, count: int) -> list[str]:
        registers = _split(operand[1:-1], ",")
        if not operand.startswith("{") or len(registers) != count:
            raise KernelError(f"`{self.code}` needs {count} registers in braces, not {operand}")
        return registers

    def _address(self, operand: str, kind: str) -> str:
        return " + ".join(self._read(term.strip(), kind) for term in operand.strip("[]").split("+"))

    def _narrow(self, operand: str) -> str:
        return f"__builtin_bit_cast(ushort, (_Float16){self._read(operand, 'f')})"

    def _read(self, operand: str, kind: str) -> str:
        if not operand.startswith("%"):
            return f"({operand})"
        value = self._bound(operand, kind + "n", ("", "+"))
        return value if kind == "n" else f"({_TYPES[kind]}){value}"

    def _write(self, operand: str, kind: str) -> str:
        return self._bound(operand, kind, ("=", "+"))

    def _bound(self, operand: str, kinds: str, modes: tuple[str, ...]) -> str:
        mode, kind, expression = self.bindings[int(operand[1:])]
        if kind not in kinds or mode not in modes:
            raise KernelError(f'in `{self.code}`, {operand} cannot have the constraint "{mode}{kind}"')
        return expression
