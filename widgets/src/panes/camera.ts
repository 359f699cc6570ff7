import type { Rect } from "../layout/scene";

export interface Point {
  x: number;
  y: number;
}

/** The point of the scene that is at the pane's centre, and the zoom. */
export interface Camera extends Point {
  zoom: number;
}

export interface Size {
  width: number;
  height: number;
}

export const centreOf = (rect: Rect): Point => ({
  x: rect.x + rect.width / 2,
  y: rect.y + rect.height / 2,
});
export const topOf = (rect: Rect): Point => ({ x: rect.x + rect.width / 2, y: rect.y });

export function viewOf(camera: Camera, pane: Size): Rect {
  const [width, height] = [pane.width / camera.zoom, pane.height / camera.zoom];
  return { x: camera.x - width / 2, y: camera.y - height / 2, width, height };
}

export function contains(outer: Rect, inner: Rect, margin = 0): boolean {
  return (
    inner.x >= outer.x + margin &&
    inner.y >= outer.y + margin &&
    inner.x + inner.width <= outer.x + outer.width - margin &&
    inner.y + inner.height <= outer.y + outer.height - margin
  );
}

/** `about` is in pixels from the pane's centre, and stays where it is. */
export function zoomed(camera: Camera, factor: number, about: Point = { x: 0, y: 0 }): Camera {
  const zoom = Math.min(3, Math.max(0.02, camera.zoom * factor));
  const change = 1 / camera.zoom - 1 / zoom;
  return { x: camera.x + about.x * change, y: camera.y + about.y * change, zoom };
}

export const fittingZoom = (scene: Size, pane: Size): number =>
  Math.min(1, pane.width / (scene.width + 24), pane.height / (scene.height + 24));

/** The nearest camera that wastes no room beyond the scene's edges. */
export function snug(camera: Camera, scene: Size, pane: Size): Camera {
  const view = viewOf(camera, pane);
  const within = (at: number, whole: number, seen: number) =>
    whole <= seen ? whole / 2 : Math.min(Math.max(at, seen / 2 - 8), whole - seen / 2 + 8);
  return {
    x: within(camera.x, scene.width, view.width),
    y: within(camera.y, scene.height, view.height),
    zoom: camera.zoom,
  };
}

/** The nearest camera that shows a rectangle, with a little room around it if it has to move. */
export function nudged(camera: Camera, pane: Size, rect: Rect): Camera {
  const view = viewOf(camera, pane);
  const by = (start: number, length: number, from: number, seen: number) => {
    const room = Math.min(16, (seen - length) / 2);
    if (start < from) return start - from - room;
    return start + length > from + seen ? start + length - from - seen + room : 0;
  };
  return {
    x: camera.x + by(rect.x, rect.width, view.x, view.width),
    y: camera.y + by(rect.y, rect.height, view.y, view.height),
    zoom: camera.zoom,
  };
}

/** Where a point of one scene lies in the other, from the pairs of places nearest to it. */
export function follow(point: Point, pairs: [Point, Point][]): Point {
  let [x, y, total] = [0, 0, 0];
  for (const [from, to] of pairs) {
    const weight = 1 / ((from.x - point.x) ** 2 + (from.y - point.y) ** 2 + 1600) ** 2;
    x += weight * (to.x - from.x);
    y += weight * (to.y - from.y);
    total += weight;
  }
  return total ? { x: point.x + x / total, y: point.y + y / total } : point;
}
