"""Fusions to export, and a C++ program that calls exports as a user's would."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from helpers import define
from other_cards import card_for

import matweld
from matweld import MatmulParams
from matweld.cli.workloads import Workload
from matweld.export import interface

MAIN = """
#include <cuda_runtime.h>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <vector>
%s
#define CHECK(x) if (int status = (x)) printf("%%s gave %%d\\n", #x, status), exit(1)

char* load(const char* path) {
  std::ifstream file(path, std::ios::binary);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  char* memory;
  CHECK(cudaMalloc(&memory, bytes.size() + 16));
  CHECK(cudaMemcpy(memory, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
  return memory;
}

void save(const char* path, const char* memory, size_t size) {
  std::vector<char> bytes(size);
  CHECK(cudaMemcpy(bytes.data(), memory, size, cudaMemcpyDeviceToHost));
  std::ofstream(path, std::ios::binary).write(bytes.data(), size);
}

// The workspace starts as rubbish, with a guard behind it. The call runs by itself, or else twice from a graph.
template <class Call>
void run(size_t size, bool is_captured, const char* (*why)(), Call call) {
  char* workspace;
  cudaStream_t stream;
  CHECK(cudaMalloc(&workspace, size + 256));
  CHECK(cudaMemset(workspace, 0x7f, size + 256));
  CHECK(cudaStreamCreate(&stream));
  if (is_captured) CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  if (call(workspace, size, stream)) printf("%%s\\n", why()), exit(1);
  if (is_captured) {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&replay, graph));
    for (int i = 0; i < 2; ++i) CHECK(cudaGraphLaunch(replay, stream));
  }
  CHECK(cudaStreamSynchronize(stream));
  char guard[256];
  CHECK(cudaMemcpy(guard, workspace + size, 256, cudaMemcpyDeviceToHost));
  for (char byte : guard) CHECK(byte != 0x7f);
}

int main() {
%s
}
"""


@dataclass
class Case:
    """A workload, with the sizes of its export and then those of other calls."""

    op: str
    sizes: list
    params: dict = field(default_factory=dict)
    arch: str | None = None
    options: dict = field(default_factory=dict)

    def workload(self, sizes):
        return replace(Workload("", self.op, "bf16", "TN", *sizes), **self.options)

    def inputs(self, sizes, device):
        return self.workload(sizes).inputs(device)

    def program(self, device):
        arch = self.arch and card_for(self.arch, device)
        fd, inputs = self.workload(self.sizes[0]).definition(), self.inputs(self.sizes[0], device)
        return fd.compile(inputs, arch=arch, params=MatmulParams(**self.params), tf32=True)


@dataclass
class Traced:
    """`make` gives the function's arguments for some sizes."""

    function: object
    make: object
    sizes: list
    options: dict = field(default_factory=dict)

    def inputs(self, sizes, device):
        return self.make(lambda *shape: torch.randn(shape, device=device).bfloat16(), *sizes)

    def program(self, device):
        return matweld.fuse(self.function, **self.options).compile(self.inputs(self.sizes[0], device))


class Defined(Traced):
    def program(self, device):
        inputs = self.inputs(self.sizes[0], device)
        return define(self.function, *inputs).compile(inputs)


def views(ops, x, w, scale):
    """Two outputs share a buffer, and one is a view of an input."""
    y = ops.linear(x, w) * (scale * 2 + 1)
    return y, ops.permute(y, [1, 0]), ops.permute(x, [1, 0])


def mean_square(weight, x, alpha):
    y = F.linear(x, weight) * alpha
    return y, y.float().square().mean(-1)


def joined(ops, x, y, w):
    return ops.cat([ops.linear(x, w), ops.linear(y, w)])


def loss(x, w, target):
    return F.cross_entropy(F.linear(x, w).float(), target)


def loss_inputs(x, m, n, k):
    return [rows := x(m, k), x(n, k), torch.randint(n, (m,), device=rows.device)]


def normed(x, weight):
    y = F.layer_norm(x, [768], weight)
    return y, y.sum(0)


def halves(x, w):
    return (x @ w.T).chunk(2, -1)


BIG, ODD = [(1024, 1536, 512), (333, 776, 1096), (1, 8, 8)], [(300, 200, 1001), (77, 408, 135)]
CASES = {
    "cooperative": Case("bias_gelu", BIG, dict(cta_tile=(128, 256, 64), cluster=(2, 1), persistent=True)),
    "pingpong": Case("bias_residual", BIG[:2], dict(pingpong=True, persistent=True)),
    "stream_k": Case("bias", [(1536, 1024, 8192), (2200, 2056, 4104), (1, 8, 8)], dict(stream_k=True)),
    "split_k": Case("bias", [(16, 1024, 4096), (5, 520, 1032)], dict(split_k=4, swap_ab=True)),
    "grouped": Case("gather_swiglu", [(2048, 512, 256), (77, 264, 192)], options=dict(groups=8)),
    "grouped_k": Case("weight_gradient", [(256, 512, 2048), (72, 264, 777)], options=dict(groups=4, layout="NT")),
    "copy_and_finish": Case("dgelu_tanh_dbias", ODD),
    "fp8": Case("blockwise_swiglu_quantized", [(512, 1024, 512), (77, 384, 640)], options=dict(dtype="e4m3")),
    "transposed_fp8": Case("blockwise", [(512, 256, 512), (77, 384, 640)], options=dict(dtype="e4m3", layout="NT")),
    "two_gemms": Case("lora", BIG[:2]),
    "prologue": Case("int8_weights", [(16, 1024, 1024), (3, 528, 272)]),
    "batched_tf32": Case("bias_relu", [(256, 256, 256), (68, 136, 72)], options=dict(dtype="tf32", batch=3)),
    "cp_async": Case("bias_gelu", [(1024, 1536, 512), (333, 776, 1088)], arch="sm_80"),
    "mma_sync_with_tma": Case("bias_gelu", BIG, arch="sm_120a"),
    "traced": Traced(
        mean_square, lambda x, b, m, n, k: [x(n, k), x(b, m, k), 0.3], [(4, 32, 96, 64), (3, 50, 200, 136)]
    ),
    "joined": Defined(joined, lambda x, a, b, n: [x(a, 64), x(b, 64), x(n, 64)], [(64, 200, 128), (77, 131, 72)]),
    "loss": Traced(loss, loss_inputs, [(512, 4096, 128), (136, 1000, 136)]),
    "argmax": Traced(
        lambda x, w: (x @ w.T).argmax(-1), lambda x, m, n: [x(m, 64), x(n, 64)], [(512, 4096), (77, 1000)]
    ),
    "views": Defined(views, lambda x, m: [x(m, 72), x(128, 72), 0.3], [(64,), (131,)]),
    "row_pass": Traced(normed, lambda x, m: [x(m, 768), x(768)], [(512,), (131,)]),
    "invariant": Traced(halves, lambda x, m: [x(m, 72), x(128, 72)], [(64,), (131,)], dict(batch_invariant=True)),
}


def interface_of(program, name="exported"):
    return interface(program, name, program._compiler.origin)


def symbol_values(own, inputs):
    """The sizes and the strides of the inputs, by the names of their parameters."""
    values = {}
    for symbol in own.domain.symbols:
        (position, axis), _ = min(symbol.axes.items(), key=lambda pair: pair[1])
        values[symbol.var.name] = inputs[position].stride(axis) if symbol.is_stride else inputs[position].size(axis)
    return values


def output_like(own, view, values):
    """An output full of ones, whose pitch has some padding wherever the export lets it vary."""
    for var, multiple, least in own.strides[view.buffer]:
        values[var.name] = (evaluated(least, values) // multiple + 2) * multiple
    shape, strides = ([evaluated(x, values) for x in numbers] for numbers in (view.shape, view.strides))
    output = torch.empty_strided(shape, strides, dtype=view.dtype.value)
    output.untyped_storage().fill_(0xFF)
    return output


def evaluated(size, values):
    return (
        size
        if isinstance(size, int)
        else int(size.evaluator({x: values.get(getattr(x, "name", "")) for x in size.walk()}))
    )


def raw(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage().cpu()).numpy()


def call_in_cpp(folder, own, inputs, tag, is_captured):
    """Stores the tensors of a call. Returns its C++, and the outputs with the files that it writes them to."""
    values = symbol_values(own, inputs)
    outputs = [output_like(own, view, values) for view in own.outline.outputs]
    lines, files = [], []
    for buffer, name in own.names.items():
        x = (inputs if buffer.kind == "in" else outputs)[int(buffer.number)]
        values[name] = x
        if isinstance(x, torch.Tensor):
            raw(x).tofile(path := folder / f"{tag}_{name}.bin")
            lines.append(f'char* {name} = load("{path}");')
            values[name] = f"{name} + {x.storage_offset() * x.itemsize}"
            files += [(name, path, x)] if buffer.kind == "out" else []
    arguments = ", ".join(str(values.get(x.name, x.name)) for group in own.parameters for x in group)
    size = f"{own.name}_workspace_bytes({', '.join(str(values[x.name]) for x in own.size_parameters)})"
    call = f"[&](void* workspace, size_t workspace_bytes, cudaStream_t stream) {{ return {own.name}({arguments}); }}"
    lines.append(f"run({size}, {int(is_captured)}, {own.name}_last_error, {call});")
    lines += [f'save("{path}", {name}, {len(raw(x))});' for name, path, x in files]
    return "{\n" + "\n".join(lines) + "\n}", [(path, x) for _, path, x in files]


def build(folder, names, main):
    """Builds each export with the command in its header, and links them as one library with `main`."""

    def compiled(name):
        command = re.search(r"//   (nvcc .*)", (folder / f"{name}.h").read_text())[1]
        subprocess.run([*command.split(), "-Werror", "all-warnings", "-Xcompiler", "-fPIC"], cwd=folder, check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(compiled, names))
    (folder / "main.cpp").write_text(main)
    subprocess.run(["nvcc", "-lib", *(f"{name}.o" for name in names), "-o", "libexports.a"], cwd=folder, check=True)
    subprocess.run(["nvcc", "main.cpp", "libexports.a", "-o", "main"], cwd=folder, check=True)
    return folder / "main"
