import { gunzipSync, strFromU8 } from "fflate";
import { fromBase64 } from "../download";

/** gzip's first bytes in base 64, with which no JSON begins. */
const PACKED = "H4sI";

/** The text that was gzipped, and then written in base 64. */
export const unpack = (packed: string): string => strFromU8(gunzipSync(fromBase64(packed)));

/** JSON, packed or plain. */
export const parse = <Data>(text: string): Data =>
  JSON.parse(text.startsWith(PACKED) ? unpack(text) : text);
