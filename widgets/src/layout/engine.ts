/** The layout worker, behind a cache: a scene that was seen or prepared needs no message. */

import type { Level, LevelLayout } from "./level";

const MOST_CACHED = 64;

export class Engine {
  private readonly url = URL.createObjectURL(
    new Blob([LAYOUT_WORKER], { type: "text/javascript" }),
  );
  private readonly worker = new Worker(this.url);
  private readonly cache = new Map<string, Promise<LevelLayout>>();
  private readonly waiting = new Map<number, (layout?: LevelLayout, error?: string) => void>();
  private count = 0;
  private broken = "";

  constructor() {
    this.worker.onmessage = ({ data }) => {
      this.waiting.get(data.id)?.(data.layout, data.error);
      this.waiting.delete(data.id);
    };
    this.worker.onerror = (event) => {
      this.broken = event.message || "the browser did not start its worker";
      for (const settle of this.waiting.values()) settle(undefined, this.broken);
    };
  }

  readonly layOut = (level: Level): Promise<LevelLayout> => {
    const key = JSON.stringify(level);
    const layout =
      this.cache.get(key) ??
      new Promise<LevelLayout>((resolve, reject) => {
        if (this.broken) throw new Error(this.broken);
        this.waiting.set(++this.count, (done, error) =>
          done ? resolve(done) : reject(new Error(error)),
        );
        this.worker.postMessage({ id: this.count, level });
      });
    if (this.cache.size > MOST_CACHED) this.cache.clear();
    this.cache.set(key, layout);
    return layout;
  };

  dispose() {
    this.worker.terminate();
    URL.revokeObjectURL(this.url);
  }
}
