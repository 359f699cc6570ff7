/** The two panes: which boxes are open, where each camera is, and how one follows the other. */

import { batch, computed, effect, type ReadonlySignal, signal, untracked } from "@preact/signals";
import { otherSide, type Selection, SIDES, type Side } from "../documents";
import type { Lineage } from "../graph/lineage";
import { ancestors, type Item, type Tree } from "../graph/tree";
import type { Level, LevelLayout } from "../layout/level";
import { isOpen, layOutScene, type Placed, type Scene, visible } from "../layout/scene";
import {
  type Camera,
  centreOf,
  contains,
  fittingZoom,
  follow,
  type Point,
  type Size,
  snug,
  topOf,
  viewOf,
} from "./camera";

const SMALL_GRAPH = 24;
const READABLE_ZOOM = 0.85;

function makePane() {
  return {
    scene: signal<Scene | null>(null),
    camera: signal<Camera>({ x: 0, y: 0, zoom: 1 }),
    size: signal<Size>({ width: 0, height: 0 }),
  };
}

/** A training step opens on the first of its largest activations. */
function mostKept(trees: (Tree | null)[]): Selection | undefined {
  const at = trees.findLastIndex((tree) => tree?.doc.training);
  const kept = Object.entries(trees[at]?.doc.training?.kept ?? {});
  const [name] = kept.reduce((a, b) => (b[1] > a[1] ? b : a), ["", 0]);
  return name ? { side: SIDES[at] as Side, name } : undefined;
}

export class Viewports {
  readonly panes = { left: makePane(), right: makePane() };
  readonly isLayingOut = signal(true);
  readonly failure = signal("");
  private readonly opened = signal<ReadonlySet<string>>(new Set());
  /** Opened only to show the run's cursor, and closed again when it moves on. */
  private readonly visiting = signal<ReadonlySet<string>>(new Set());
  private readonly open = computed(() => new Set([...this.opened.value, ...this.visiting.value]));
  private readonly pairs = computed(() => this.findPairs());
  private leader: Side = "left";
  private steady: string | null = null;
  private target: Selection | null = null;
  private isPristine = true;
  private isPassing = false;
  private turn = 0;
  readonly dispose: () => void;

  constructor(
    private readonly trees: Record<Side, ReadonlySignal<Tree | null>>,
    private readonly lineage: ReadonlySignal<Lineage>,
    private readonly layOut: (level: Level) => Promise<LevelLayout>,
  ) {
    const stops = [
      effect(() => {
        const both = SIDES.map((side) => trees[side].value);
        untracked(() => this.isPristine && this.openFirstPicture(both));
      }),
      effect(
        () =>
          void this.draw(
            SIDES.map((side) => trees[side].value),
            this.open.value,
          ),
      ),
    ];
    this.dispose = () => {
      for (const stop of stops) stop();
    };
  }

  private openFirstPicture(trees: (Tree | null)[]) {
    const keys = new Set<string>();
    const [left] = trees;
    const openAll = (item: Item) => {
      for (const key of item.keys) keys.add(key);
      item.children.forEach(openAll);
    };
    if (left && left.root.size <= SMALL_GRAPH)
      for (const tree of trees) if (tree) openAll(tree.root);
    let main = left?.root;
    while (main?.children.filter((child) => child.size).length === 1) {
      main = main.children.find((child) => child.size);
      for (const key of main?.box ? main.keys : []) keys.add(key);
    }
    this.target = mostKept(trees) ?? this.lineage.value.mostTelling ?? null;
    this.opened.value = new Set([...keys, ...(this.target ? this.keysAround(this.target) : [])]);
  }

  private async draw(trees: (Tree | null)[], open: ReadonlySet<string>) {
    const turn = ++this.turn;
    this.isLayingOut.value = true;
    try {
      const scenes = await Promise.all(
        trees.map((tree) => tree && layOutScene(tree, open, this.layOut)),
      );
      if (turn !== this.turn) return;
      batch(() => {
        const before = this.panes[this.leader].scene.value;
        for (const [at, side] of SIDES.entries()) this.panes[side].scene.value = scenes[at] ?? null;
        this.keepPlace(before);
        this.settle();
        this.failure.value = "";
        this.isLayingOut.value = false;
      });
    } catch (error) {
      this.failure.value = `The layout failed: ${error}`;
      this.isLayingOut.value = false;
    }
  }

  /** Hold the item that was clicked, or the one nearest the centre, still on the screen. */
  private keepPlace(before: Scene | null) {
    const { scene, camera } = this.panes[this.leader];
    const now = new Map([...(scene.value?.placed.values() ?? [])].map((p) => [p.item.key, p]));
    const distance = (placed: Placed) =>
      placed.item.key === this.steady
        ? -1
        : Math.hypot(topOf(placed).x - camera.value.x, placed.y - camera.value.y);
    const kept = [...(before?.placed.values() ?? [])].filter((placed) => now.has(placed.item.key));
    const old = kept.reduce((a, b) => (a && distance(a) <= distance(b) ? a : b), kept[0]);
    const moved = old && now.get(old.item.key);
    if (old && moved) {
      const { x, y, zoom } = camera.value;
      camera.value = { x: x + topOf(moved).x - topOf(old).x, y: y + moved.y - old.y, zoom };
    }
    this.steady = null;
  }

  private settle() {
    if (this.isPristine) this.frameFirstPicture();
    else if (this.target) this.bringIntoView(this.target);
    else this.lead(this.panes[this.leader].scene.value ? this.leader : "left");
    if (!this.isPristine) this.target = null;
  }

  private frameFirstPicture() {
    const shown = SIDES.filter((side) => this.panes[side].scene.value);
    const zooms = shown.map((side) =>
      fittingZoom(this.panes[side].scene.value as Scene, this.panes[side].size.value),
    );
    const zoom = Math.max(READABLE_ZOOM, Math.min(...zooms));
    for (const side of shown) {
      const { scene, camera, size } = this.panes[side];
      const names = !this.target
        ? []
        : side === this.target.side
          ? [this.target.name]
          : this.lineage.value.counterparts(this.target);
      const placed = this.find(side, names.at(-1));
      const centre = placed ? centreOf(placed) : { x: (scene.value as Scene).width / 2, y: 0 };
      camera.value = snug({ ...centre, zoom }, scene.value as Scene, size.value);
    }
  }

  private find(side: Side, name: string | undefined): Placed | undefined {
    const scene = this.panes[side].scene.value;
    return scene && name !== undefined ? visible(scene, scene.tree.items.get(name)) : undefined;
  }

  private bringIntoView(target: Selection) {
    const { scene, camera, size } = this.panes[target.side];
    const placed = this.find(target.side, target.name);
    if (!placed || !scene.value) return;
    // The user's own click must not move the picture; a cursor is shown with room around it.
    const room = this.isPassing ? 48 : 0;
    const head = { ...placed, y: placed.y - room, height: Math.min(placed.height, 50) + 2 * room };
    if (!contains(viewOf(camera.value, size.value), head)) {
      const zoom = Math.max(camera.value.zoom, READABLE_ZOOM);
      camera.value = snug({ ...centreOf(head), zoom }, scene.value, size.value);
    }
    this.lead(target.side);
    const other = this.panes[otherSide(target.side)];
    const twin = this.find(otherSide(target.side), this.lineage.value.counterparts(target).at(-1));
    if (twin && other.scene.value) {
      const { zoom } = camera.value;
      const { x } = snug({ ...centreOf(twin), zoom }, other.scene.value, other.size.value);
      other.camera.value = { x, y: twin.y + camera.value.y - placed.y, zoom };
    }
  }

  /** Places that are the same in both scenes: left first. */
  private findPairs(): [Point, Point][] {
    const [left, right] = SIDES.map((side) => this.panes[side].scene.value);
    const byKey = new Map([...(left?.placed.values() ?? [])].map((p) => [p.item.key, p]));
    return [...(right?.placed.values() ?? [])].flatMap((placed): [Point, Point][] => {
      const { node, key } = placed.item;
      const twins = node && this.lineage.value.counterparts({ side: "right", name: node.name });
      const twin = byKey.get(twins ? `node:${twins.at(-1)}` : key);
      return twin ? [[topOf(twin), topOf(placed)]] : [];
    });
  }

  private lead(side: Side) {
    this.leader = side;
    const camera = this.panes[side].camera.value;
    const other = this.panes[otherSide(side)];
    const pairs =
      side === "left" ? this.pairs.value : this.pairs.value.map(([a, b]): [Point, Point] => [b, a]);
    other.camera.value = { ...follow(camera, pairs), zoom: camera.zoom };
  }

  private keysAround(selection: Selection): string[] {
    const items = [
      this.trees[selection.side].value?.items.get(selection.name),
      ...this.lineage.value
        .counterparts(selection)
        .map((name) => this.trees[otherSide(selection.side)].value?.items.get(name)),
    ];
    return items.flatMap((item) => (item ? ancestors(item).flatMap((box) => box.keys) : []));
  }

  /** Open what hides a node or its counterparts, and show both. */
  reveal(selection: Selection, inPassing = false) {
    this.isPristine = false;
    this.isPassing = inPassing;
    this.target = selection;
    this.leader = selection.side;
    this.steady = `node:${selection.name}`;
    const keys = this.keysAround(selection);
    const [open, kept] = [this.open.value, this.opened.value];
    const closes = inPassing && [...open].some((key) => !kept.has(key) && !keys.includes(key));
    if (!closes && !this.isLayingOut.value && keys.every((key) => open.has(key))) {
      this.steady = null;
      batch(() => this.settle());
      return;
    }
    batch(() => {
      if (!inPassing) this.opened.value = new Set([...this.open.value, ...keys]);
      this.visiting.value = new Set(inPassing ? keys : []);
    });
  }

  /** Lay out now what `reveal` will need, so that the next step or match finds it in the cache. */
  prepare(selection: Selection) {
    const open = new Set([...this.opened.value, ...this.keysAround(selection)]);
    for (const tree of SIDES.flatMap((side) => this.trees[side].value ?? [])) {
      layOutScene(tree, open, this.layOut).catch(() => "reported if it is ever drawn");
    }
  }

  toggle(side: Side, item: Item) {
    const keys = new Set(this.open.value);
    const wasOpen = isOpen(item, keys);
    const twins = item.node ? this.lineage.value.counterparts({ side, name: item.node.name }) : [];
    for (const key of [...item.keys, ...twins.map((name) => `node:${name}`)]) {
      if (!wasOpen) keys.add(key);
      else keys.delete(key);
    }
    // An If or Loop opens together with its bodies.
    for (const body of item.node ? item.children : []) keys.add(body.key);
    this.show(keys, side, item.key);
  }

  closeAll() {
    this.show(new Set(), this.leader, null);
  }

  private show(keys: ReadonlySet<string>, leader: Side, steady: string | null) {
    [this.isPristine, this.target, this.leader, this.steady] = [false, null, leader, steady];
    batch(() => {
      this.opened.value = keys;
      this.visiting.value = new Set();
    });
  }

  /** From here on, the viewport is the user's. */
  touch() {
    if (this.isPristine) [this.isPristine, this.target] = [false, null];
  }

  move(side: Side, camera: Camera) {
    this.touch();
    batch(() => {
      this.panes[side].camera.value = camera;
      this.lead(side);
    });
  }

  fit() {
    this.touch();
    for (const { scene, camera, size } of Object.values(this.panes)) {
      const whole = scene.value;
      if (whole)
        camera.value = {
          x: whole.width / 2,
          y: whole.height / 2,
          zoom: fittingZoom(whole, size.value),
        };
    }
  }

  resize(side: Side, size: Size) {
    const pane = this.panes[side];
    const { x, y, zoom } = pane.camera.value;
    batch(() => {
      pane.camera.value = { x, y: y + (size.height - pane.size.value.height) / 2 / zoom, zoom };
      pane.size.value = size;
      if (this.isPristine) this.frameFirstPicture();
    });
  }
}
