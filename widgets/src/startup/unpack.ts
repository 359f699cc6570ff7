import { fromBase64 } from "../download";

/** What was gzipped, and then written in base 64. */
export const unpack = (packed: string): Response =>
  new Response(
    new Blob([fromBase64(packed)]).stream().pipeThrough(new DecompressionStream("gzip")),
  );
