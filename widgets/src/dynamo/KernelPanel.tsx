import { Code } from "../controls/Code";
import type { Props } from "../store";

/** In the inspector, which is too narrow to read a kernel in. */
export const KernelPreview = ({ store, code }: Props & { code: string }) => (
  <section class="gd-preview">
    <p>
      <span class="gd-muted">Generated code</span>
      <button
        type="button"
        class="gd-link"
        onClick={() => {
          store.tab.value = "Kernel";
        }}
      >
        Open below
      </button>
    </p>
    <pre class="gd-code">{code}</pre>
  </section>
);

/** The first call of each kernel that Inductor wrote. */
function Kernels({ store }: Props) {
  const side = store.sideOf("optimized");
  const seen = new Set<number | undefined>([undefined]);
  const nodes = (side && store.docs[side].value?.nodes) || [];
  const kernels = nodes.filter(({ code }) => !seen.has(code) && seen.add(code));
  return (
    <>
      <p class="gd-muted">Select a kernel to read the code that Inductor wrote for it.</p>
      <div class="gd-list">
        {kernels.map(({ name, op, scope }) => (
          <button key={name} type="button" onClick={() => store.selectIn("optimized", name)}>
            <span>{op}</span>
            <small>{scope}</small>
          </button>
        ))}
      </div>
    </>
  );
}

/** The selected kernel's source or, for an exported node, that of the first kernel that has it. */
export function KernelPanel({ store }: Props) {
  const selection = store.selection.value;
  const side = store.sideOf("optimized");
  const graph = side && store.docs[side].value;
  const origins = store.nodeOf(selection)?.origins ?? [];
  const kernel =
    selection?.side === side
      ? store.nodeOf(selection)
      : graph?.nodes.find(
          (node) => node.code !== undefined && node.origins?.some((it) => origins.includes(it)),
        );
  const code = graph?.codes?.[kernel?.code ?? -1];
  return (
    <div class="gd-kernel">
      {kernel && code ? <Code pieces={{ [kernel.name]: code }} /> : <Kernels store={store} />}
    </div>
  );
}
