/** The layout worker, behind a cache: a scene that was seen or prepared needs no message. */

import { unpack } from "../startup/unpack";
import type { Level, LevelLayout } from "./level";

const MOST_CACHED = 64;

export class Engine {
  private readonly cache = new Map<string, Promise<LevelLayout>>();
  private readonly waiting = new Map<number, (layout?: LevelLayout, error?: string) => void>();
  private readonly worker: Promise<Worker>;
  private url = "";
  private count = 0;

  /** `fail` is called if the worker cannot start, or dies. */
  constructor(fail: (error: unknown) => void) {
    this.worker = this.start(fail);
    this.worker.catch(fail);
  }

  private async start(fail: (error: unknown) => void) {
    this.url = URL.createObjectURL(new Blob([unpack(PACKED_WORKER)], { type: "text/javascript" }));
    const worker = new Worker(this.url);
    worker.onmessage = ({ data }) => {
      this.waiting.get(data.id)?.(data.layout, data.error);
      this.waiting.delete(data.id);
    };
    worker.onerror = (event) => {
      event.preventDefault();
      fail(event.message || "the browser did not start the worker that lays out graphs.");
    };
    return worker;
  }

  readonly layOut = (level: Level): Promise<LevelLayout> => {
    const key = JSON.stringify(level);
    const layout =
      this.cache.get(key) ??
      new Promise<LevelLayout>((resolve, reject) => {
        const id = ++this.count;
        this.waiting.set(id, (done, error) => (done ? resolve(done) : reject(new Error(error))));
        this.worker.then((worker) => worker.postMessage({ id, level }), reject);
      });
    if (this.cache.size > MOST_CACHED) this.cache.clear();
    this.cache.set(key, layout);
    return layout;
  };

  dispose() {
    const stop = (worker: Worker) => {
      worker.terminate();
      URL.revokeObjectURL(this.url);
    };
    this.worker.then(stop, () => "it never started");
  }
}
