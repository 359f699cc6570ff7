import { computed, signal } from "@preact/signals";
import { expect, test, vi } from "vitest";
import { SIDES } from "../src/documents";
import { Lineage } from "../src/graph/lineage";
import { buildTree } from "../src/graph/tree";
import { Viewports } from "../src/panes/viewports";
import type { GraphDoc } from "../src/protocol";
import { FUSED_DIFF, fused, layOut, residual } from "./graphs";

async function open(left: GraphDoc, right: GraphDoc) {
  const docs = { left: signal(left), right: signal(right) };
  const viewports = new Viewports(
    {
      left: computed(() => buildTree(docs.left.value)),
      right: computed(() => buildTree(docs.right.value)),
    },
    computed(() => new Lineage(docs.left.value, docs.right.value, FUSED_DIFF)),
    layOut,
  );
  for (const side of SIDES) viewports.resize(side, { width: 200, height: 150 });
  const drawn = async () => {
    await vi.waitFor(() => expect(viewports.isLayingOut.value).toBe(false), 10_000);
    return SIDES.map((side) => viewports.panes[side].camera.value);
  };
  await drawn();
  return { docs, viewports, drawn };
}

test.each([true, false])("a new right graph moves no view (touched: %s)", async (isTouched) => {
  const { docs, viewports, drawn } = await open(residual(), fused());
  if (isTouched) viewports.reveal({ side: "right", name: "add" });
  const first = await drawn();
  docs.right.value = { ...residual(), name: "optimized" };
  expect((await drawn())[0]).toEqual(first[0]);
  docs.right.value = fused();
  expect(await drawn()).toEqual(first);
});

/** x → the named ops side by side, each in a box with a Neg → Sum */
function siblings(name: string, order: string[]): GraphDoc {
  const nodes = order.flatMap((op, box) => [
    { name: op, op, inputs: [0], outputs: [2 + 2 * box], box, origins: [op] },
    { name: `-${op}`, op: "Neg", inputs: [2 + 2 * box], outputs: [3 + 2 * box], box, origins: [] },
  ]);
  return {
    name,
    count: 7,
    nodes: [...nodes, { name: "sum", op: "Sum", inputs: [3, 5, 7], outputs: [1] }],
    values: Array.from({ length: 8 }, (_, at) => ({ name: `${at}`, type: 0 })),
    types: [{ kind: "input", shape: [] }],
    boxes: order.map((id) => ({ id, label: id, kind: "scope" })),
    sources: [],
    inputs: [0],
    outputs: [1],
  };
}

test("siblings stand in the model's order in both panes, whatever the runtime's is", async () => {
  const order = ["query", "key", "value"];
  const { viewports } = await open(
    siblings("exported", order),
    siblings("optimized", ["key", "query", "value"]),
  );
  for (const side of SIDES) {
    const placed = [...(viewports.panes[side].scene.value?.placed.values() ?? [])];
    const boxes = placed.filter(({ item }) => item.box).sort((a, b) => a.x - b.x);
    expect(boxes.map(({ item }) => item.label)).toEqual(order);
  }
});
