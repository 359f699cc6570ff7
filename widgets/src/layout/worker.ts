import { instance } from "@viz-js/viz";
import { type Level, nestedLayout } from "./level";

const layOut = instance().then((graphviz) =>
  nestedLayout((dot) => graphviz.renderString(dot, { format: "json0" })),
);

layOut.catch(reportError);

self.onmessage = async ({ data }: MessageEvent<{ id: number; level: Level }>) => {
  try {
    self.postMessage({ id: data.id, layout: (await layOut)(data.level) });
  } catch (error) {
    self.postMessage({ id: data.id, error: String(error) });
  }
};
