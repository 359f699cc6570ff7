import { instance } from "@viz-js/viz";
import { fromDot, type Level, toDot } from "./level";

const graphviz = instance();

self.onmessage = async ({ data }: MessageEvent<{ id: number; level: Level }>) => {
  try {
    const drawn = (await graphviz).renderString(toDot(data.level), { format: "json0" });
    self.postMessage({ id: data.id, layout: fromDot(data.level, JSON.parse(drawn)) });
  } catch (error) {
    self.postMessage({ id: data.id, error: String(error) });
  }
};
