/** Op families, for colour, by ONNX's names and ATen's. The first pattern that matches wins. */

import type { NodeDoc } from "../protocol";

const FAMILIES: [string, RegExp][] = [
  ["partition", /^Partition$/],
  ["break", /^graph break$/],
  ["control", /^Python$/],
  ["kernel", /^(cpp|triton)_/],
  ["layer", /^extern_kernels\./],
  ["control", /^(if|loop|scan|cond|while_loop|wrap_with.*)$/i],
  ["quantize", /^(dynamic)?(de)?quantizeLinear$|^cast|^memcpy|^_?to(_copy)?$|^type_as/i],
  ["attention", /attention|rotary/i],
  ["layer", /conv(?!ert)|gemm|matmul|einsum|lstm|gru|rnn|^linear|^(add|b)?mm/i],
  ["norm", /norm|lrn/i],
  ["activation", /elu|silu|sigmoid|tanh|soft|clip|clamp|swish|mish|glu/i],
  ["pool", /pool|^reduce|^arg|topk|^(mean|sum)$/i],
  [
    "shape",
    /shape|squeeze|flatten|transpose|permute|view|size|concat|split|slice|select|^(cat|t)$/i,
  ],
  [
    "shape",
    /gather|scatter|embedding|index|expand|tile|pad|reorder|identity|contiguous|range|sequence/i,
  ],
];

/** Whether it stands for the nodes that a provider compiled as one. */
export const isPartition = (node?: NodeDoc): boolean =>
  node?.op === "Partition" && !!node.attributes?.provider;

export const familyOf = (op: string): string =>
  FAMILIES.find(([, pattern]) => pattern.test(op))?.[0] ?? "math";
