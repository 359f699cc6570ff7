/** The two panes: which boxes are open, where each camera is, and how one follows the other. */

import { batch, computed, effect, type ReadonlySignal, signal, untracked } from "@preact/signals";
import { type BySide, otherSide, type Selection, SIDES, type Side } from "../documents";
import type { Lineage } from "../graph/lineage";
import { isPartition } from "../graph/ops";
import { ancestors, type Item, type Tree } from "../graph/tree";
import type { Level, LevelLayout } from "../layout/level";
import { isOpen, type Placed, type Scene, visible } from "../layout/scene";
import {
  type Camera,
  centreOf,
  contains,
  fittingZoom,
  follow,
  nudged,
  type Point,
  type Size,
  snug,
  viewOf,
  zoomed,
} from "./camera";
import { isAnotherExport, mostKept, openAtFirst } from "./firstPicture";
import { carry, layOutBoth, pairsOf } from "./places";

const READABLE_ZOOM = 0.85;

function makePane() {
  return {
    scene: signal<Scene | null>(null),
    camera: signal<Camera>({ x: 0, y: 0, zoom: 1 }),
    size: signal<Size>({ width: 0, height: 0 }),
  };
}

/** The top of an item: all that must be seen of a tall one. */
const headOf = (placed: Placed, room = 0) => ({
  ...placed,
  y: placed.y - room,
  height: Math.min(placed.height, 50) + 2 * room,
});

export class Viewports {
  readonly panes = { left: makePane(), right: makePane() };
  readonly isLayingOut = signal(true);
  readonly failure = signal("");
  /** The pane that has the whole width, if one has. */
  readonly alone = signal<Side | null>(null);
  private readonly opened = signal<ReadonlySet<string>>(new Set());
  /** Opened only to show the run's cursor, and closed again when it moves on. */
  private readonly visiting = signal<ReadonlySet<string>>(new Set());
  private readonly open = computed(() => new Set([...this.opened.value, ...this.visiting.value]));
  private readonly pairs = computed(() => {
    const [left, right] = SIDES.map((side) => this.panes[side].scene.value);
    return left && right ? pairsOf(left, right, this.lineage.value) : [];
  });
  /** What the user last saw. Each new graph is placed from this, so that no error adds up. */
  private seen: BySide<{ scene: Scene; camera: Camera }> = {};
  private revealed: Selection | null = null;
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
    let before: (Tree | null)[] = [];
    /** A new export has come, and its optimized graph has not. */
    let isAnew = false;
    const stops = [
      effect(() => {
        const both = SIDES.map((side) => trees[side].value);
        untracked(() => {
          const [left = null, right = null] = before;
          if (isAnotherExport(left, both[0] ?? null))
            [this.isPristine, isAnew] = [true, both[1] === right];
          else if (right && !isAnew) this.touch();
          else if (both[1] !== right) isAnew = false;
          if (this.isPristine) this.openFirstPicture(both);
          before = both;
        });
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
    this.target = mostKept(trees) ?? this.lineage.value.mostTelling ?? null;
    this.opened.value = new Set([
      ...openAtFirst(trees),
      ...(this.target ? this.keysAround(this.target) : []),
    ]);
  }

  private async draw(trees: (Tree | null)[], open: ReadonlySet<string>) {
    const turn = ++this.turn;
    this.isLayingOut.value = true;
    try {
      const scenes = await layOutBoth(trees, open, this.lineage.peek(), this.layOut);
      if (turn !== this.turn) return;
      batch(() => {
        this.adopt(scenes);
        this.failure.value = "";
        this.isLayingOut.value = false;
      });
    } catch (error) {
      this.failure.value = `The layout failed: ${error}`;
      this.isLayingOut.value = false;
    }
  }

  private adopt(scenes: (Scene | null)[]) {
    const isSwitch =
      !this.isPristine &&
      !this.target &&
      SIDES.some((side, at) => this.panes[side].scene.value?.tree !== scenes[at]?.tree);
    if (!isSwitch) this.seen = {};
    for (const [at, side] of SIDES.entries()) {
      const { scene, camera } = this.panes[side];
      const old = this.seen[side] ?? (scene.value && { scene: scene.value, camera: camera.value });
      scene.value = scenes[at] ?? null;
      if (old && scene.value) camera.value = carry(old.camera, old.scene, scene.value, this.steady);
      if (old && isSwitch) this.seen[side] = old;
    }
    this.steady = null;
    if (!isSwitch || !this.seen.right) this.settle();
  }

  private settle() {
    this.seen = {};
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
      const placed = this.target && this.standIn(side, this.target);
      const centre = placed ? centreOf(placed) : { x: (scene.value as Scene).width / 2, y: 0 };
      camera.value = snug({ ...centre, zoom }, scene.value as Scene, size.value);
    }
    if (this.target) this.showCounterparts(this.target);
  }

  /** What a pane draws for a node of either pane. */
  private standIn(side: Side, at: Selection): Placed | undefined {
    const scene = this.panes[side].scene.value;
    const name = side === at.side ? at.name : this.lineage.value.counterparts(at).at(-1);
    return scene && name !== undefined ? visible(scene, scene.tree.items.get(name)) : undefined;
  }

  private bringIntoView(target: Selection) {
    const { scene, camera, size } = this.panes[target.side];
    const placed = this.standIn(target.side, target);
    if (!placed || !scene.value) return;
    // The user's own click must not move the picture; a cursor is shown with room around it.
    const head = headOf(placed, this.isPassing ? 48 : 0);
    if (!contains(viewOf(camera.value, size.value), head)) {
      const zoom = Math.max(camera.value.zoom, READABLE_ZOOM);
      camera.value = snug({ ...centreOf(head), zoom }, scene.value, size.value);
    }
    this.lead(target.side);
    const other = this.panes[otherSide(target.side)];
    const twin = this.standIn(otherSide(target.side), target);
    if (twin && other.scene.value) {
      const { zoom } = camera.value;
      const { x } = snug({ ...centreOf(twin), zoom }, other.scene.value, other.size.value);
      other.camera.value = { x, y: twin.y + camera.value.y - placed.y, zoom };
    }
    this.showCounterparts(target);
  }

  /** Shift the other pane so that it shows all that a node was made from, or as much as fits. */
  private showCounterparts(at: Selection) {
    const side = otherSide(at.side);
    const { camera, size } = this.panes[side];
    for (const name of this.lineage.value.counterparts(at)) {
      const placed = this.standIn(side, { side, name });
      if (placed && size.value.width)
        camera.value = nudged(camera.value, size.value, headOf(placed));
    }
  }

  /** Where a camera of one pane looks in the other. */
  private across(side: Side, camera: Camera): Point {
    const pairs = this.pairs.value;
    return follow(camera, side === "left" ? pairs : pairs.map(([a, b]) => [b, a]));
  }

  private lead(side: Side) {
    this.leader = side;
    const camera = this.panes[side].camera.value;
    this.panes[otherSide(side)].camera.value = { ...this.across(side, camera), zoom: camera.zoom };
  }

  private keysAround(selection: Selection): string[] {
    const own = this.trees[selection.side].value?.items.get(selection.name);
    // A partition's counterpart is its box, which may stay closed.
    const twins = isPartition(own?.node) ? [] : this.lineage.value.counterparts(selection);
    const other = this.trees[otherSide(selection.side)].value;
    const items = [own, ...twins.map((name) => other?.items.get(name))];
    return items.flatMap((item) => (item ? ancestors(item).flatMap((box) => box.keys) : []));
  }

  /** Open what hides a node or its counterparts, and show both. */
  reveal(selection: Selection, inPassing = false) {
    this.isPristine = false;
    this.isPassing = inPassing;
    this.target = this.revealed = selection;
    if (this.alone.value) this.alone.value = selection.side;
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
    const trees = SIDES.map((side) => this.trees[side].value);
    layOutBoth(trees, open, this.lineage.peek(), this.layOut).catch(
      () => "reported if it is ever drawn",
    );
  }

  toggle(side: Side, item: Item, opens = !isOpen(item, this.open.value)) {
    const keys = new Set(this.open.value);
    const twins = item.node ? this.lineage.value.counterparts({ side, name: item.node.name }) : [];
    for (const key of [...item.keys, ...twins.map((name) => `node:${name}`)]) {
      if (opens) keys.add(key);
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

  /** The other pane goes along from where it is, and does not jump to where it would be put. */
  move(side: Side, camera: Camera) {
    this.touch();
    [this.leader, this.seen] = [side, {}];
    const [own, other] = [this.panes[side].camera, this.panes[otherSide(side)].camera];
    const [from, to] = [this.across(side, own.value), this.across(side, camera)];
    const { x, y } = own.value.zoom === other.value.zoom ? other.value : from;
    batch(() => {
      own.value = camera;
      other.value = { x: x + to.x - from.x, y: y + to.y - from.y, zoom: camera.zoom };
    });
  }

  zoom(factor: number) {
    const side = this.alone.value ?? this.leader;
    this.move(side, zoomed(this.panes[side].camera.value, factor));
  }

  /** Show the whole of one item. */
  frame(side: Side, item: Item) {
    const { scene, camera, size } = this.panes[side];
    const placed = scene.value?.placed.get(item);
    if (!placed) return;
    this.touch();
    camera.value = { ...centreOf(placed), zoom: fittingZoom(placed, size.value) };
    this.seen = {};
    this.lead(side);
  }

  fit() {
    this.touch();
    this.seen = {};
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

  /** The top of the picture stays where it is, unless that would hide the selected node. */
  resize(side: Side, size: Size) {
    const { camera, size: old } = this.panes[side];
    const keepTop = ({ x, y, zoom }: Camera) => ({
      x,
      y: y + (size.height - old.value.height) / 2 / zoom,
      zoom,
    });
    const placed = this.revealed && this.standIn(side, this.revealed);
    const wasInView = placed && contains(viewOf(camera.value, old.value), headOf(placed));
    const seen = this.seen[side];
    if (seen) seen.camera = keepTop(seen.camera);
    batch(() => {
      camera.value = keepTop(camera.value);
      old.value = size;
      if (wasInView) camera.value = nudged(camera.value, size, headOf(placed));
      if (this.isPristine) this.frameFirstPicture();
    });
  }
}
