/** Op families, for colour. The first pattern that matches wins. */

const FAMILIES: [string, RegExp][] = [
  ["control", /^(If|Loop|Scan)$/],
  ["quantize", /^(Dynamic)?(De)?quantizeLinear$|^Cast|^Memcpy/i],
  ["attention", /Attention|Rotary/],
  ["layer", /Conv(?!ert)|Gemm|MatMul|Einsum|LSTM|GRU|RNN/],
  ["norm", /Norm|LRN/],
  ["activation", /[Ee]lu|Sigmoid|Tanh|Soft|Clip|Swish|Mish|Glu/],
  ["pool", /Pool|^Reduce|^Arg|TopK/],
  [
    "shape",
    /Reshape|[Ss]queeze|Flatten|Transpose|Shape|Size|Concat|Split|Slice|Gather|Scatter|Expand|Tile|Pad|Reorder|Identity|Range|Sequence/,
  ],
];

export const familyOf = (op: string): string =>
  FAMILIES.find(([, pattern]) => pattern.test(op))?.[0] ?? "math";
