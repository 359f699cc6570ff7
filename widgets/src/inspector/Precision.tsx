import { breakable } from "../controls/breakable";
import { Live } from "../controls/Live";
import type { Selection } from "../documents";
import type { NodeDoc } from "../protocol";
import type { Props } from "../store";
import { exportedNames } from "../tune/blocking";

const MOST_SCOPES = 3;

/** The switches that keep a node, the scopes around it or its op type in float32. */
export function Precision({
  store,
  selection,
  node,
}: Props & { selection: Selection; node: NodeDoc }) {
  const lowering = store.docs.state.value?.lowering;
  const tree = store.trees[selection.side].value;
  const names = tree ? exportedNames(tree, node) : [];
  if (!lowering || !tree || !names.length) return null;
  const blocked = new Set(lowering.blocked);
  const allBlocked = (fits: (other: NodeDoc) => boolean) =>
    tree.doc.nodes
      .filter(fits)
      .every((other) => exportedNames(tree, other).every((name) => blocked.has(name)));

  const parts = node.scope?.split(/\.(?!\d+(?:\.|$))/) ?? [];
  const scopes = parts.map((_, at) => parts.slice(0, at + 1).join(".")).reverse();
  const switches = [
    { label: "this node", entries: names, isOn: names.some((name) => blocked.has(name)) },
    ...scopes.slice(0, MOST_SCOPES).map((scope) => ({
      label: scope,
      entries: [scope],
      isOn: allBlocked((other) => `${other.scope}.`.startsWith(`${scope}.`)),
    })),
  ];
  if (tree.doc.name === "exported") {
    const isOn = allBlocked((other) => other.op === node.op);
    switches.push({ label: `every ${node.op}`, entries: [node.op], isOn });
  }
  return (
    <section class="gd-keep" role="group" aria-label="Keep in float32">
      <p>Keep in float32:</p>
      <Live store={store} capability="tune">
        {switches.map(({ label, entries, isOn }) => (
          <label key={label}>
            <input
              type="checkbox"
              checked={isOn}
              disabled={!!store.needs.value || store.isWaiting.value}
              onChange={() => {
                store.viewports.touch();
                store.ask("block", { entries, on: !isOn });
              }}
            />
            <span>{breakable(label)}</span>
          </label>
        ))}
      </Live>
    </section>
  );
}
