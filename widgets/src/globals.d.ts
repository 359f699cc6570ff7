/** The layout worker's source, gzipped and in base 64, put in by build.mjs. */
declare const PACKED_WORKER: string;
declare module "*.css";
