"""Seeded programs of writes, views and reads. Their values are small integers, so every order of sums is exact."""

import random

import torch
from torch.utils._pytree import tree_leaves

SIZE = 8
VIEWS = (
    "{}",
    "{}",
    "{}.T",
    "{}[2:6]",
    "{}[:4]",
    "{}[:, 4:]",
    "{}[::2]",
    "{}[at : at + 4]",
    "{}[1:5, 2:6]",
    "{}.view(2, 4, 8)[1]",
    "{}.view(4, 2, 8).transpose(0, 1)[0]",
    "{}.chunk(2, 1)[0]",
)
WRITES = (
    "{}.add_({})",
    "{}.add_({})",
    "{}.copy_({})",
    "{}.neg_().sub_({})",
    "{}[:] += {}",
    "torch.neg({1}, out={0})",
    "{}[rows] = ({})[:3]",
    "{}[rows] += ({})[:3]",
    "{}[:, rows] = ({})[:, :3]",
    "{}[1] = ({})[0]",
    "{}.diagonal().add_(({})[0, 0])",
)


def inputs_of(device, seed):
    """Two tensors to write, of which one is a corner of a larger one, two operands, an index and a position."""
    draw = torch.Generator().manual_seed(seed)
    p, q, x, w = (torch.randint(-1, 2, (rows, SIZE), generator=draw).half().to(device) for rows in (8, 11, 8, 8))
    return [p, q[2:10], x, w, torch.tensor([2, -1, 0], device=device), 3]


def source_of(seed):
    chance, made = random.Random(seed), []
    scope = dict(zip(["p", "q", "x", "w", "rows", "at"], inputs_of("cpu", 0), strict=True), torch=torch)

    def whole():
        return chance.choice(["p", "q", "p", "x", *made])

    def value(rows=SIZE, columns=SIZE):
        """It has memory of its own, since eager leaves a copy between overlapping views undefined."""
        cut = "" if rows == columns == SIZE else f"[{SIZE - rows}:, :{columns}]"
        product = f"{chance.choice(['x', 'x', whole()])}[:{rows}] @ w[:, :{columns}]"
        other = f"{whole()}{chance.choice(['', '.T'])}{cut}"
        forms = [product, product, f"({product}).relu() - {other}", f"{other}.clone()", f"{other}.roll(1, 0)"]
        return chance.choice([*forms, f"{chance.choice(made)}{cut}" if made else product])

    lines = []
    for _ in range(chance.randint(2, 6)):
        if chance.random() < 0.35:
            lines.append(f"v{len(made)} = {value()}")
            made.append(f"v{len(made)}")
            continue
        view = chance.choice(VIEWS).format(chance.choice("ppq"))
        rows, columns = eval(view, scope).shape
        write = chance.choice(WRITES).format(view, value(rows, columns))
        lines.append(chance.choice([write, write, write, f"{view}.addmm_(x[:{rows}], w[:, :{columns}])"]))
    results = [*chance.sample(made, chance.randint(0, len(made))), *chance.sample(["p", "q[2:]", value()], 2)]
    return "\n    ".join(["def program(p, q, x, w, rows, at):", *lines, f"return {', '.join(results)}"])


def check(seed, device, compile_it):
    """Compares the results, which of them lie in an argument, and all of the arguments' memory with eager's."""
    exec(source := source_of(seed), scope := {"torch": torch})
    outcomes = []
    for function in scope["program"], compile_it(scope["program"]):
        inputs = inputs_of(device, seed)
        results, memories = tree_leaves(function(*inputs)), [x.untyped_storage() for x in inputs[:-1]]
        places = [[x.untyped_storage() is memory for memory in memories] for x in results]
        outcomes.append(([x.tolist() for x in (*results, inputs[0], inputs[1]._base, *inputs[2:4])], places))
    assert outcomes[0] == outcomes[1], f"seed {seed}:\n{source}"
